"""A netCDF file comes back whole, and CF says what in it is missing."""

import netCDF4
import numpy as np
import pytest
import xarray as xr

import fasttucker as ft
from tests.io.forms import GUESS, dense, gappy, guessed, hourly

DIMS = ("time", "station")
TRUTH = hourly()[:60].to_numpy()
GAPS = gappy(hourly()[:60]).isna().to_numpy()


def created(folder, units="days since 2024-01-01", calendar="standard", format="NETCDF4"):
    file = netCDF4.Dataset(folder / "in.nc", "w", format=format)
    file.createDimension("time", None)
    file.createDimension("station", 2)
    time = file.createVariable("time", "f8", ("time",))
    time.setncatts({"units": units, "calendar": calendar})
    time[:] = np.arange(60)
    return file


def add(file, kind="f4", fill_value=None, gap=None, **attrs):
    variable = file.createVariable("x", kind, DIMS, fill_value=fill_value)
    variable.setncatts(attrs)
    variable[:] = np.ma.masked_array(TRUTH, GAPS) if gap is None else np.where(GAPS, gap, TRUTH)


def filled_file(folder, **keywords):
    source, fill = guessed(folder / "in.nc", sentinels=False, **keywords)
    source.write(folder / "out.nc", fill)
    return netCDF4.Dataset(folder / "out.nc")


PACKED = {"kind": "i2", "scale_factor": 0.001, "add_offset": 12.0}
MARKS = {
    "fill value": {"fill_value": -999},
    "default fill value": {},
    "packed default": PACKED,
    "two marks": {"fill_value": -999, "gap": -9999, "missing_value": np.float32(-9999)},
    "valid range": {"gap": 45, "valid_range": np.float32([0, 30])},
    "valid minimum": {"gap": -5, "valid_min": 0},
    "packed range": PACKED | {"gap": 40, "valid_range": np.int16([-20000, 20000])},
    "unpacked range": PACKED | {"gap": 40, "valid_range": np.float32([0, 30])},
    "whole unpacked range": PACKED | {"gap": 40, "valid_range": np.int32([0, 30])},
    "wide packed range": PACKED | {"gap": 40, "valid_range": np.int32([-20000, 20000])},
    "unsigned": {"kind": "i2", "scale_factor": 0.0004, "_Unsigned": "true", "fill_value": -1},
}


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize("marks", MARKS.values(), ids=MARKS)
def test_what_cf_calls_missing_is_filled_and_the_rest_keeps_its_bits(tmp_path, marks, format):
    with created(tmp_path, format=format) as file:
        add(file, **marks)
    filled_file(tmp_path).close()
    result = dense(ft.read(tmp_path / "out.nc", sentinels=False))
    np.testing.assert_allclose(result, np.where(GAPS, GUESS, TRUTH), atol=1e-3)
    old, new = (xr.load_dataset(tmp_path / name, decode_cf=False) for name in ("in.nc", "out.nc"))
    xr.testing.assert_identical(new["x"].where(~GAPS), old["x"].where(~GAPS))


def test_a_fill_is_clipped_to_what_the_file_holds(tmp_path):
    with created(tmp_path) as file:
        add(file, "i2", -32768, scale_factor=0.0003, add_offset=18.0)
        file["x"][:] = np.ma.masked_array(TRUTH + 5, GAPS)
    source, fill = guessed(tmp_path / "in.nc")
    source.write(tmp_path / "out.nc", fill)
    np.testing.assert_allclose(dense(ft.read(tmp_path / "out.nc"))[GAPS], 18 - 32767 * 0.0003)
    assert source.data.notes[0].startswith(f"clipped {GAPS.sum()} fills to the range that the file")


def test_groups_flags_and_attributes_are_kept(tmp_path):
    with created(tmp_path) as file:
        add(file, fill_value=-999, ancillary_variables="qc")
        file.title = "levels"
        file.createVariable("lat", "f4", ("station",))[:] = [1.5, 2.5]
        flags = file.createVariable("qc", "i1", DIMS, fill_value=-1)
        flags.flag_values = np.int8([0, 4, 9])
        flags[:] = np.ma.masked_array(np.resize([0, 4, 9], GAPS.shape), GAPS)
        file.createGroup("quality").createVariable("flag", "i1", DIMS)[:] = 1
    assert ft.read(tmp_path / "in.nc").features[1].tolist() == [[1.5], [2.5]]
    with filled_file(tmp_path, interval=True) as file:
        assert (file.title, file["quality"]["flag"][:].sum()) == ("levels", GAPS.size)
        np.testing.assert_array_equal(file["qc"][:].mask, GAPS)
    result = xr.load_dataset(tmp_path / "out.nc")
    np.testing.assert_array_equal(result["x_filled"], GAPS, strict=True)
    np.testing.assert_array_equal(result["x_low"], np.where(GAPS, GUESS - 1, np.nan))


@pytest.mark.parametrize("calendar", ["360_day", "standard"])
def test_months_since(tmp_path, calendar):
    with created(tmp_path, "months since 1960-01-01", calendar) as file:
        add(file)
    assert ft.read(tmp_path / "in.nc").time_modes == [0]
    with filled_file(tmp_path) as file:
        assert (file["time"][:].tolist(), file["x"][:].count()) == ([*range(60)], GAPS.size)


def test_whole_numbers_keep_their_total(tmp_path):
    with created(tmp_path) as file:
        add(file, "i4", -1)
    with filled_file(tmp_path) as file:
        assert file["x"][:][GAPS].sum() == pytest.approx(GUESS * GAPS.sum(), abs=1)


def test_the_data_may_stand_in_a_group(tmp_path):
    with created(tmp_path) as file:
        add(file.createGroup("mast/top"), fill_value=-999)
        add(file.createGroup("soil"), fill_value=-999)
    data = ft.read(tmp_path / "in.nc")
    assert data.axes[0].kind == "date"
    assert data.notes == ["read group '/mast/top'; `sheet` names another: '/soil'"]
    with filled_file(tmp_path, sheet="soil") as file:
        assert [file[x][:].count() for x in ("soil/x", "mast/top/x")] == [120, (~GAPS).sum()]
        assert file["soil/x_filled"][:].sum() == GAPS.sum()
    with pytest.raises(ValueError, match="`sheet` must be one of its groups"):
        ft.read(tmp_path / "in.nc", sheet="air")
