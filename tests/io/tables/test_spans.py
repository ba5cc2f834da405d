"""No row is added that never existed."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fasttucker as ft
from tests.io.forms import filled, gappy, guessed, hourly, rewritten, saved

FRAME = hourly(days=28)


def long(frame):
    return frame.melt(ignore_index=False, var_name="site", value_name="v").dropna().reset_index()


@pytest.mark.parametrize("days", [7, 6, 5])
def test_closed_hours_and_days_get_no_rows(days):
    whole = FRAME[FRAME.index.day_of_week < days].between_time("08:00", "17:00")
    assert filled(whole.drop(whole.index[[4, 19, 20]])).index.equals(whole.index)


def test_each_shop_keeps_its_own_hours():
    late = FRAME.between_time("11:00", "22:00")
    whole = long(
        pd.concat([FRAME["s0"].between_time("07:00", "15:00"), late["s1"]], axis=1, sort=True)
    )
    assert len(filled(whole.drop([30, 400]))) == len(whole)


def test_rows_lost_at_random_are_not_closed_hours():
    for seed in range(10):
        kept = np.random.default_rng(seed).random(len(FRAME)) < 0.3 + seed / 20
        kept[[0, -1]] = True
        assert len(filled(FRAME[kept])) == len(FRAME)


def test_a_series_gets_rows_within_its_own_span():
    frame = FRAME.copy()
    frame.iloc[:300, 0] = frame.iloc[500:, 1] = np.nan
    whole = long(frame)
    assert len(filled(whole.drop([9, 10, 600]))) == len(whole)
    assert len(filled(whole, add_rows="all")) == FRAME.size


@pytest.mark.parametrize("year", ["2024", "2022", "2203"])
def test_a_stray_date_is_named_and_gets_no_rows_towards_it(tmp_path, year):
    text = FRAME.to_csv().replace("2023-05-20 05", f"{year}-05-20 05")
    with pytest.warns(ft.ReadWarning, match=f"'{year}-05-20 05:00:00' lies far from the other"):
        axis = ft.read(saved(tmp_path, text)).axes[0]
    assert (len(axis), axis.extended(1)[0]) == (len(FRAME) + 1, pd.Timestamp("2023-05-29"))
    assert len(rewritten(tmp_path, text).splitlines()) == len(FRAME) + 2


def test_a_stray_year_beside_weeks_gets_no_rows():
    rows = [(year, week) for year in (2017, 2018, 2019) for week in range(1, 53)] + [(2091, 5)]
    assert len(filled(pd.DataFrame(rows, columns=["year", "week"]).assign(v=1.5))) == len(rows)


def test_a_year_of_360_days(tmp_path):
    days = [(month, day) for month in (1, 2, 3) for day in range(1, 31)]
    for header, form in (("date", "2001-{:02}-{:02}"), ("year,month,day", "2001,{},{}")):
        rows = [f"{header},v", *(form.format(*day) + ",7.3" for day in days)]
        text = "\n".join(rows[:61] + rows[62:])
        assert rewritten(tmp_path, text, marks=False).splitlines() == rows


def test_a_year_without_leap_days():
    days = pd.date_range("2023-01-01", "2024-12-31").drop(pd.Timestamp("2024-02-29"))
    assert len(filled(pd.DataFrame({"v": 1.5}, days))) == len(days)


def test_a_climate_model_s_dates_keep_their_distances():
    days = xr.date_range("2001-02-27", periods=6, calendar="360_day")[[0, 1, 2, 4, 5]]
    data = ft.read(xr.DataArray(np.arange(5.0), {"time": days}))
    assert (data.time_modes, data.indices[:, 0].tolist()) == ([0], [0, 1, 2, 4, 5])


@pytest.mark.parametrize("scale", [1, 0.1])
@pytest.mark.parametrize("form", ["index", "named index", "file"])
def test_uneven_numbers_are_places_with_no_steps_between(tmp_path, form, scale):
    depths = np.cumsum(np.resize([1, 2, 1, 7], 20))
    frame = gappy(pd.DataFrame({"v": 1.5, "w": 2.5}, (depths * scale).round(1)))
    frame = frame if form == "index" else frame.rename_axis("depth")
    source, fill = guessed(saved(tmp_path, frame.to_csv()) if form == "file" else frame)
    np.testing.assert_allclose(source.data.axes[0].positions, (depths - 1) / 2)
    assert (source.data.shape, len(source.filled(fill))) == ((20, 2), 20)


@pytest.mark.parametrize("form", ["index", "column", "file"])
def test_durations_are_time(tmp_path, form):
    whole = pd.DataFrame({"v": 7.3}, pd.to_timedelta(np.arange(8) * 6, "h").rename("elapsed"))
    given = whole.drop(whole.index[[2, 4, 5]])
    given = {"index": given, "column": given.reset_index(), "file": saved(tmp_path, given.to_csv())}
    result = filled(given[form], max_gap=pd.Timedelta("6h")).reset_index()
    assert list(pd.to_timedelta(result["elapsed"])) == list(whole.index.delete([4, 5]))
