import numpy as np
import pytest
import torch

from fasttucker.kernels.cpu.scores.grouping import SortKey
from fasttucker.kernels.cpu.train.shuffle import Shuffler
from fasttucker.kernels.spec import StepSettings


def epoch_orders(count, epochs, batch_size=1000, seed=0):
    positions = np.arange(count, dtype=np.int32)
    settings = StepSettings(batch_size, 1.0, 0.0, "mse", 1.0, (), False, True, seed)
    indices = positions[:, None] + np.arange(3, dtype=np.int32)
    shuffler = Shuffler(indices, positions.astype(float), torch.float32, settings)
    for epoch in range(epochs):
        windows = []
        for window in range(shuffler.windows):
            indices, values = shuffler.fill(epoch * shuffler.windows + window)
            assert torch.equal(indices, values.int()[:, None] + torch.arange(3))
            windows.append(values.numpy().astype(int))
        yield np.concatenate(windows)


@pytest.mark.parametrize("count", [1, 2, 17, 1025, 99_999, 600_007])
def test_each_entry_comes_once_an_epoch(count):
    for order in epoch_orders(count, 2, batch_size=999):
        np.testing.assert_array_equal(np.sort(order), np.arange(count))


@pytest.mark.parametrize("count", [100_000, 800_000])
def test_batches_of_sorted_data_look_random(count):
    first, second = epoch_orders(count, 2)
    assert abs(np.corrcoef(np.argsort(first) // 1000, np.argsort(second) // 1000)[0, 1]) < 0.02
    # The spread of a batch's mean position, against that of independent draws.
    spread = first.reshape(-1, 1000).mean(1).std() / (count / np.sqrt(12 * 1000))
    assert 0.8 < spread < 1.2
    batches = np.argsort(first) // 1000
    assert np.mean(batches[1:] == batches[:-1]) < 0.015


def test_every_entry_is_as_likely_to_come_first():
    counts = np.bincount([order[0] for order in epoch_orders(37, 3700, batch_size=1)], minlength=37)
    assert np.sum((counts - 100) ** 2 / 100) < 70  # χ² with 36 degrees of freedom, at p = 0.001.


@pytest.mark.parametrize("count", [20_000, 300_000])
@pytest.mark.parametrize("tasks", [1, 16])
def test_sorting_keeps_each_batch_and_its_weights(count, tasks):
    indices = np.random.default_rng(0).integers(0, 50, (count, 3), np.int32)
    values = np.arange(count, dtype=np.float32)[:, None] + np.float32([0, 0.5])
    settings = StepSettings(1000, 1.0, 0.0, "mse", 1.0, (), False, True, 0)
    plain = Shuffler(indices, values, torch.float32, settings)
    by_last = Shuffler(
        indices, values, torch.float32, settings, (2, 0, 1), SortKey(50, 0, 1, 0), tasks=tasks
    )
    assert (by_last.dealing.tasks > 1) == (tasks > 1)
    for window in range(2):
        records, carried = (x.numpy() for x in by_last.fill(window))
        positions = carried[:, 0].astype(int)
        np.testing.assert_array_equal(carried, values[positions])
        np.testing.assert_array_equal(records, indices[positions][:, [2, 0, 1]])
        assert (np.diff(records[:, 0].reshape(-1, 1000)) >= 0).all()
        expected = plain.fill(window)[1][:, 0].reshape(-1, 1000)
        np.testing.assert_array_equal(np.sort(positions.reshape(-1, 1000)), np.sort(expected))
