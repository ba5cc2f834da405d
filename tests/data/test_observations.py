import tracemalloc

import numpy as np
import pytest
import torch

from fasttucker import Observations


def grid(shape=(6, 7, 40)):
    indices = np.argwhere(np.ones(shape))
    return Observations(indices, np.arange(len(indices)), shape)


def test_nan_is_missing_and_zero_is_data():
    data = Observations(torch.tensor([[0, 1], [4, 0], [1, 1]]), torch.tensor([0, np.nan, -2]))
    assert data.indices.tolist() == [[0, 1], [1, 1]] and data.values.tolist() == [0, -2]
    assert (data.shape, data.indices.dtype, data.values.dtype) == ((5, 2), np.int32, np.float32)
    assert len(Observations([[0, 0], [0, 1]], np.ma.array([1, 2], mask=[True, False]))) == 1


@pytest.mark.parametrize("size", [3, 10**5, 2**31 - 1])
def test_repeats_are_averaged_in_order_of_appearance(size):
    last = [size - 1] * 5
    data = Observations([last, [0] * 5, last, [1, 0, 0, 0, 0], last], [1, 5, 2, 7, 6], [size] * 5)
    assert data.values.tolist() == [3, 5, 7] and data.duplicates == 2


def test_keys_that_would_wrap_around_stay_distinct():
    assert len(Observations([[0, 0, 0, 0], [16, 0, 0, 0]], [1, 2], [2**20] * 4)) == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([[0, -1]], [1]), IndexError, "-1.*mode 1"),
        (([[2, 0]], [1], (2, 2)), IndexError, "2.*mode 0"),
        (([[2**32, 0]], [1], (2, 2)), IndexError, "mode 0"),
        (([[0.0, 1.0]], [1]), TypeError, "integers"),
        (([[0, 1]], [1, 2]), ValueError, "1 coordinates but 2 values"),
        (([[0, 1], [1, 1]], [1, np.inf]), ValueError, "entry 1 is infinite"),
        (([[0, 1]], ["a"]), TypeError, "real numbers"),
        (([[0]], [1]), ValueError, "2 to 6 modes"),
        (([[0, 1]], [1], (2, 2, 2)), ValueError, "3 modes"),
    ],
)
def test_bad_entries(arguments, error, message):
    with pytest.raises(error, match=message):
        Observations(*arguments)


def test_memory_maps_are_not_copied(tmp_path):
    np.save(tmp_path / "i.npy", np.zeros((2_000_000, 2), np.int32))
    np.save(tmp_path / "v.npy", np.zeros(2_000_000, np.float32))
    indices, values = (np.load(tmp_path / name, mmap_mode="r") for name in ("i.npy", "v.npy"))
    tracemalloc.start()
    data = Observations(indices, values, assume_unique=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(data.indices, indices) and np.shares_memory(data.values, values)
    assert peak < 1e6


def test_split_follows_the_published_protocol():
    data = grid()
    order = np.random.default_rng(42).permutation(len(data))
    observed, test = data.split(0.1, 0.9, seed=42)
    assert observed.values.tolist() == order[:168].tolist()
    assert test.values.tolist() == order[168:].tolist()


@pytest.mark.parametrize(("gaps", "length"), [("random", 1), ("fibres", 40), ("blocks", 5)])
def test_parts_are_disjoint_and_keep_their_runs_whole(gaps, length):
    data = grid()
    parts = data.split(0.8, 0.1, 0.1, gaps=gaps, length=length)
    assert sorted(np.concatenate([part.values for part in parts])) == data.values.tolist()
    for part, share in zip(parts, (0.8, 0.1, 0.1), strict=True):
        assert abs(len(part) - share * len(data)) <= length
        assert set(np.unique(part.values // length, return_counts=True)[1]) == {length}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: data.split(0.5, 0.4), "add up to 1"),
        (lambda data: data.split(0.5, 0.5, gaps="rows"), "gaps must be"),
    ],
)
def test_bad_splits(call, message):
    with pytest.raises(ValueError, match=message):
        call(grid())
