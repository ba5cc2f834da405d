import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
import xarray as xr

import fasttucker as ft
from tests.io.forms import GUESS, dense, filled, guessed

GAPPY = np.array([[0, np.nan, 2], [-3, 4, np.nan]])
FULL = np.nan_to_num(GAPPY, nan=GUESS)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numpy(dtype):
    array = np.asfortranarray(GAPPY.astype(dtype))
    np.testing.assert_array_equal(dense(ft.read(array)), GAPPY)
    np.testing.assert_array_equal(filled(array), FULL.astype(dtype), strict=True)
    assert np.isnan(array).sum() == 2


def test_masked_values_are_never_read_and_integers_stay_exact():
    array = np.ma.array([[2**60 + 1, 999], [1, 2]], mask=[[0, 1], [0, 0]], hard_mask=True)
    assert 999 not in ft.read(array).values
    result = filled(array)
    assert np.ma.isMaskedArray(result)
    assert result.tolist() == [[2**60 + 1, 7], [1, 2]]
    assert array.mask[0, 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_torch(dtype):
    tensor = torch.tensor(GAPPY, dtype=dtype, requires_grad=True)
    torch.testing.assert_close(filled(tensor), torch.tensor(FULL, dtype=dtype), rtol=0, atol=0)


def test_xarray_keeps_its_coordinates_whatever_their_order():
    days = pd.to_datetime(["2024-01-04", "2024-01-01", "2024-01-02"])
    array = xr.DataArray(GAPPY, {"site": ["b", "a"], "day": days}, attrs={"units": "m"})
    data = ft.read(array)
    assert data.time_modes == [1]
    np.testing.assert_array_equal(dense(data), [[4, np.nan, np.nan, -3], [np.nan, 2, np.nan, 0]])
    xr.testing.assert_identical(filled(array, marks=False), array.copy(data=FULL))


def test_zero_is_data_unless_it_is_named(tmp_path):
    counts = np.uint8([[0, 1], [2, 3]])
    scipy.io.savemat(tmp_path / "in.mat", {"tensor": counts, "note": "kept", "step": 5})
    source, fill = guessed(tmp_path / "in.mat")
    assert len(source.data) == 4
    assert "`missing=0`" in source.data.notes[0]
    source, fill = guessed(tmp_path / "in.mat", missing=0, interval=True)
    source.write(tmp_path / "out.mat", fill)
    result = scipy.io.loadmat(tmp_path / "out.mat")
    np.testing.assert_array_equal(result["tensor"], np.uint8([[7, 1], [2, 3]]), strict=True)
    assert result["tensor_filled"].tolist() == [[1, 0], [0, 0]]
    assert (result["tensor_low"][0, 0], result["note"][0]) == (GUESS - 1, "kept")
    assert len(ft.read(tmp_path / "out.mat")) == 4


def test_npy_and_npz(tmp_path):
    np.save(tmp_path / "in.npy", GAPPY)
    source, fill = guessed(tmp_path / "in.npy")
    source.write(tmp_path / "OUT.NPY", fill)
    np.testing.assert_array_equal(np.load(tmp_path / "OUT.NPY"), FULL)
    with pytest.raises(ValueError, match="an array with intervals"):
        source.check_output(tmp_path / "out.npy", interval=True)
    np.savez(tmp_path / "two.npz", speed=GAPPY, flow=FULL)
    with pytest.raises(ValueError, match="`value`: 'speed', 'flow'"):
        ft.read(tmp_path / "two.npz")
    assert len(ft.read(tmp_path / "two.npz", value="flow")) == 6


def test_max_gap_runs_along_the_named_time():
    array = np.array([[1, np.nan, np.nan, 4], [1, 2, 3, 4]])
    assert not np.isnan(filled(array, time=0, max_gap=1)).any()
    assert np.isnan(filled(array, time=1, max_gap=1)).sum() == 2
    with pytest.raises(ValueError, match="needs a time mode"):
        filled(array, max_gap=1)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (np.array([[1, np.inf]]), ValueError, r"at \(0, 1\) is infinite"),
        (np.ones((1,) * 7), ValueError, "1 to 6 modes"),
        (np.ones((2, 0)), ValueError, "none of them empty"),
        (np.ones((2, 2), complex), TypeError, "real numbers"),
        ({"a": 1}, TypeError, "cannot read a dict"),
    ],
)
def test_bad_arrays(data, error, message):
    with pytest.raises(error, match=message):
        ft.read(data)


def test_pickles_are_never_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([[{}]]))
    with pytest.raises(ValueError, match="holds objects"):
        ft.read(tmp_path / "objects.npy")
