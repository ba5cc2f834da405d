import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fasttucker as ft
from fasttucker.io.labels.alignment import align
from fasttucker.io.labels.axes import Axis
from fasttucker.io.options import ReadOptions
from fasttucker.io.read import open_like

HOURS = pd.date_range("2024-01-01", periods=24 * 30, freq="h")
TIMES = {
    "hours": HOURS[:40],
    "zoned days": pd.date_range("2024-03-01", periods=40, tz="Europe/Paris"),
    "month ends": pd.date_range("2020-01-31", periods=40, freq="ME"),
    "quarters": pd.date_range("2010-01-01", periods=40, freq="QS"),
    "working days": pd.bdate_range("2024-01-01", periods=40),
    "opening hours": HOURS[(HOURS.hour >= 9) & (HOURS.hour < 14) & (HOURS.day_of_week < 6)],
    "years": pd.Index(range(1980, 2020)),
    "tenths": pd.Index(np.arange(40) / 10),
    "durations": pd.to_timedelta(np.arange(40) * 90, "s"),
}


def wide(index, columns="ab"):
    values = np.arange(len(index) * len(columns)).reshape(len(index), -1) + 0.5
    return pd.DataFrame(values, pd.Index(index, name="time"), list(columns)).rename(columns=str)


def aligned(old, new, **keywords):
    fitted = ft.read(old)
    data = open_like(new, ReadOptions(), fitted.axes, fitted.schema).data
    return align(fitted.axes, data, **keywords), data


def reloaded(axis):
    state = axis.state()
    arrays = {key: state.pop(key) for key in ("labels", "given") if key in state}
    return Axis.from_state(json.loads(json.dumps(state)) | arrays)


@pytest.mark.parametrize("times", TIMES.values(), ids=TIMES)
def test_time_goes_on_by_its_steps(times):
    old = wide(times[:-12]).reset_index()
    assert list(reloaded(ft.read(old).axes[0]).extended(12)) == list(times[-12:])
    alignment, data = aligned(old, wide(times[-1:]).reset_index())
    assert list(alignment.axes[0].labels) == list(times)
    assert alignment.axes[0].even and alignment.moved == (None, None)
    assert alignment.coordinates(data.indices).tolist() == [[len(times) - 1, k] for k in (0, 1)]


@pytest.mark.parametrize("calendar", ["noleap", "standard"])
def test_months_that_are_dated_by_their_middles_go_on_alike(calendar):
    starts = xr.date_range("2001", periods=28, freq="MS", calendar=calendar)
    months = xr.DataArray(np.arange(27.0), {"time": starts[:-1] + (starts[1:] - starts[:-1]) / 2})
    whole = ft.read(months).axes[0].labels
    assert list(ft.read(months[:13]).axes[0].extended(14)) == list(whole[13:])


def test_a_version_1_axis_finds_its_step():
    state = ft.read(wide(TIMES["working days"][:-5])).axes[0].state()
    del state["grid"], state["zone"]
    state["regular"] = True
    assert list(Axis.from_state(state).extended(5)) == list(TIMES["working days"][-5:])


def test_new_labels_go_last():
    alignment, _ = aligned(wide(HOURS[:5], "bc"), wide(HOURS[3:4], "cab"))
    assert list(alignment.axes[1].labels) == ["b", "c", "a"]
    assert [rows.tolist() for rows in alignment.rows] == [[3], [1, 2, 0]]


def test_earlier_and_in_between_times_move_the_old_rows():
    between = HOURS[[4, 4]] + pd.to_timedelta([20, 40], "min")
    alignment, _ = aligned(wide(HOURS[3:6]), wide(between.insert(0, HOURS[0])))
    assert alignment.moved[0].tolist() == [3, 4, 7]
    assert alignment.rows[0][[0, -1]].tolist() == [0, 6]
    np.testing.assert_allclose(alignment.axes[0].positions[4:], [4, 4 + 1 / 3, 4 + 2 / 3, 5])


def test_one_reading_between_steps_leaves_the_axis_even():
    alignment, _ = aligned(wide(HOURS[:6]), wide([HOURS[5] + pd.Timedelta("40min")]))
    assert alignment.axes[0].even and list(alignment.axes[0].labels) == list(HOURS[:7])


def test_a_time_far_off_is_refused():
    with pytest.raises(ValueError, match=r"time 2204-01-01 00:00:00 lies 1,577,\d+ steps from"):
        aligned(wide(HOURS), wide(pd.to_datetime(["2204-01-01"])))


def test_rows_that_count_agree_by_position_or_follow():
    old, new = np.ones((4, 2)), np.ones((2, 3))
    alignment, _ = aligned(old, new)
    assert (alignment.shape, alignment.by_position) == ((4, 3), (True, True))
    alignment, _ = aligned(old, new, following=[0])
    assert (alignment.rows[0].tolist(), len(alignment.axes[0])) == ([4, 5], 6)


def test_a_bare_array_has_its_rows_in_the_fitted_order():
    labels = {"site": ["c", "a", "b"], "time": HOURS[[3, 2, 0]]}
    array = xr.DataArray(np.arange(9.0).reshape(3, 3), labels)
    fitted, bare = ft.read(array), ft.read(array.values)
    alignment = align([reloaded(axis) for axis in fitted.axes], bare)
    np.testing.assert_array_equal(alignment.coordinates(bare.indices), fitted.indices)
