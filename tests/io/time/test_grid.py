"""Times that are regular to their owner get their absent rows and the right next steps."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fasttucker as ft
from fasttucker.io.future import blank_future
from fasttucker.io.labels.alignment import align
from fasttucker.io.options import Extent, ReadOptions
from fasttucker.io.read import open_like, open_source
from fasttucker.io.source import Fill
from tests.io.forms import filled, hourly, rewritten

HOURS = pd.date_range("2024-03-01", periods=240, freq="h", name="time")
MONTHS = pd.date_range("2010", periods=72, freq="MS")
CALENDARS = {
    **{
        freq: pd.date_range("2010", periods=72, freq=freq)
        for freq in [
            "BME",
            "BMS",
            "BQE",
            "SMS",
            "SMS-16",
            "SME",
            "WOM-3FRI",
            "QE-NOV",
            "YE-JUN",
            "2W",
            "4W",
            "30D",
        ]
    },
    "30th": pd.DatetimeIndex(
        [pd.Timestamp("2010-01-30") + pd.DateOffset(months=k) for k in range(72)]
    ),
    "15th at noon": MONTHS + pd.Timedelta("14D12h"),
    "zoned": MONTHS.tz_localize("America/New_York"),
}


def series(times):
    return pd.DataFrame({"v": np.arange(len(times)) + 0.5}, pd.Index(times, name="time"))


def late(times, most, unit="s", least=0):
    return times + pd.to_timedelta(np.random.default_rng(0).integers(least, most, len(times)), unit)


@pytest.mark.parametrize("times", CALENDARS.values(), ids=CALENDARS)
def test_calendar_steps(times):
    given = series(times[:60].delete([7, 13, 14, 30]))
    assert list(filled(given).index) == list(times[:60])
    assert list(ft.read(given).axes[0].extended(12)) == list(times[60:])


def test_the_last_working_day_may_be_a_holiday():
    times = CALENDARS["BME"]
    own = times.where(times.month != 12, times - pd.offsets.BDay())
    assert list(filled(series(own.delete(5))).index) == list(own)
    assert ft.read(series(own[:60])).axes[0].extended(1)[0] == times[60]


@pytest.mark.parametrize("calendar", ["noleap", "julian", "all_leap", "360_day"])
@pytest.mark.parametrize("freq", ["MS", "QS", "ME", "YS", "D"])
def test_model_calendars(calendar, freq):
    times = xr.date_range("0850-01-01", periods=64, freq=freq, calendar=calendar, use_cftime=True)
    array = xr.DataArray(np.arange(59.0), {"time": times[:60].delete(9)})
    source = open_source(array, ReadOptions())
    data = source.data
    assert data.shape == (60, 1)
    future = blank_future(source.schema(), data.axes, 4)
    ahead = future.filled(Fill(future.gaps(Extent()), np.zeros(4), None, False))
    assert list(ahead.time.values) == list(times[60:])


@pytest.mark.parametrize(
    ("freq", "most", "unit", "least"),
    [
        ("h", 4, "s", 0),
        ("h", 4, "s", -3),
        ("min", 3, "s", 0),
        ("s", 90, "ms", 0),
        ("D", 600, "s", 0),
    ],
)
def test_late_stamps_have_gaps_and_are_written_back_unchanged(freq, most, unit, least):
    steps = pd.date_range("2024-03-01", periods=241, freq=freq)
    stamps = late(steps[:240], most, unit, least)
    given = series(stamps.delete(range(100, 112)))
    assert list(filled(given).index) == [*stamps[:100], *steps[100:112], *stamps[112:]]
    axis = ft.read(given).axes[0]
    assert axis.even and axis.extended(1)[0] == steps[240]


@pytest.mark.parametrize("freq", ["h", "min", "B"])
def test_each_station_may_be_late_by_itself(freq):
    steps = pd.date_range("2024-03-01", periods=100, freq=freq, tz="Europe/Oslo").repeat(3)
    rows = pd.DataFrame({"site": list("abc") * 100, "time": late(steps, 4), "v": 1.5})
    assert ft.read(rows).shape == (3, 100)
    assert len(filled(rows.drop([30, 31, 32, 100]))) == 300


def test_bursts_of_readings_are_not_one_late_step():
    bursts = HOURS[:30].repeat(5) + pd.to_timedelta(np.tile(range(5), 30), "s")
    assert len(ft.read(series(bursts))) == len(filled(series(bursts))) == 150


def test_a_slow_clock():
    stamps = (HOURS[0] + pd.to_timedelta(np.arange(500) * 61.3, "s")).round("s")
    assert len(filled(series(stamps.delete([200, 201])))) == 500


def test_irregular_visits_get_no_rows():
    days = np.random.default_rng(0).integers(1, 30, 60).cumsum()
    assert len(filled(series(HOURS[0] + pd.to_timedelta(days, "D")))) == 60


@pytest.mark.parametrize(
    "numbers",
    [45292 + np.arange(100) / 24, 2001 + (np.arange(100) + 0.5) / 12],
    ids=["serial", "year"],
)
def test_rounded_numbers(numbers):
    result = filled(series(numbers.round(4)).drop(numbers.round(4)[[40, 41]]).reset_index())
    np.testing.assert_allclose(result["time"], numbers, rtol=0, atol=2e-4)


def spelled(times, form):
    return times.strftime(form)


PERIODS = {
    "hours": spelled(HOURS, "%d.%m.%Y %H:%M - ") + spelled(HOURS.shift(1), "%d.%m.%Y %H:%M"),
    "remark": spelled(HOURS, "%F %R - ") + spelled(HOURS.shift(1), "%F %R (CET)"),
    "clock": spelled(HOURS, "%F %R-") + spelled(HOURS.shift(1), "%R"),
    "tight": spelled(HOURS, "%d.%m.%Y %R-") + spelled(HOURS.shift(1), "%d.%m.%Y %R"),
    "iso": spelled(HOURS, "%FT%RZ/") + spelled(HOURS.shift(1), "%FT%RZ"),
    "months": spelled(MONTHS, "%F to ") + spelled(MONTHS + pd.offsets.MonthEnd(), "%F"),
    "words": spelled(MONTHS, "%d %b %Y - ") + spelled(MONTHS + pd.offsets.MonthEnd(), "%d %b %Y"),
}


@pytest.mark.parametrize("periods", PERIODS.values(), ids=PERIODS)
def test_a_period_in_one_cell(tmp_path, periods):
    whole = pd.DataFrame({"period": periods, "v": 7.3})
    text = whole.drop([13, 22, 23, 24, 25]).to_csv(index=False)
    assert rewritten(tmp_path, text, marks=False) == whole.to_csv(index=False)


@pytest.mark.parametrize("times", ["days", "months", "opening hours"])
def test_offsets_in_text_follow_the_clock_through_summer(tmp_path, times):
    hours = pd.date_range("2024-03-01", "2024-05-01", freq="h", tz="Europe/Berlin")
    times = {
        "days": pd.bdate_range("2024-01-01", "2024-12-01", tz="Europe/Berlin"),
        "months": MONTHS.tz_localize("Europe/Berlin"),
        "opening hours": hours[(hours.hour >= 9) & (hours.hour < 17)],
    }[times]
    whole = series(times).assign(v=7.3)
    text = whole.drop(times[[13, 18, -30, -4]]).to_csv()
    assert rewritten(tmp_path, text, marks=False) == whole.to_csv()


def updated(old, new):
    fitted = ft.read(old)
    data = open_like(new, ReadOptions(), fitted.axes, fitted.schema).data
    return align(fitted.axes, data, lasting=True).axes[0]


@pytest.mark.parametrize("seconds", [1, -1])
def test_a_late_stamp_in_new_data_is_its_step(seconds):
    axis = updated(series(HOURS[:100]), series(HOURS[100:101] + pd.Timedelta(seconds=seconds)))
    assert axis.even and list(axis.labels) == list(HOURS[:101])


@pytest.mark.parametrize("year", [2025, 2034, 2023])
@pytest.mark.parametrize("count", [1, 2, 24])
def test_a_mistyped_year_is_refused_by_an_update(year, count):
    new = HOURS[200 : 199 + count].append(pd.DatetimeIndex([HOURS[230].replace(year=year)]))
    with pytest.raises(ValueError, match=f"time {year}-03-10 14:00:00 lies far from the fitted"):
        updated(series(HOURS[:200]), series(new))


@pytest.mark.parametrize("freq", ["W", "D"])
def test_the_steps_towards_a_mistyped_year_do_not_excuse_it(freq):
    times = pd.date_range("2020", periods=102, freq=freq)
    with pytest.raises(ValueError, match="lies far from the fitted"):
        updated(series(times[:100]), series([times[100], times[101] + pd.DateOffset(years=1)]))


@pytest.mark.parametrize("extra", ["2023-05-09 04:27", "1970-01-01", "2032-05-09"])
@pytest.mark.parametrize("form", [lambda frame: frame, lambda frame: frame.to_xarray()])
def test_one_odd_stamp_does_not_flatten_the_forecast(extra, form):
    frame = hourly(days=20)
    frame.loc[pd.Timestamp(extra)] = 12.0
    ahead = ft.Completer("interpolate").fit(form(frame.sort_index())).forecast(24)["s0"]
    np.testing.assert_allclose(ahead, 12 + 5 * np.cos(np.arange(24) * np.pi / 12), atol=1.5)


def test_readings_may_go_on_after_a_long_outage():
    assert updated(series(HOURS), series(HOURS[:2] + pd.Timedelta("400D"))).even


def test_late_stamps_keep_the_daily_cycle():
    frame = hourly(days=20)
    ahead = ft.Completer(effort="fast").fit(frame.set_axis(late(frame.index, 4))).forecast(24)
    assert ahead["s0"].std() > 2.5


def test_a_reading_between_steps_stands_for_the_nearest():
    times = HOURS.where(HOURS[50] != HOURS, HOURS[50] + pd.Timedelta("20min"))
    assert list(filled(series(times)).index) == list(times)
    assert ft.read(series(times)).axes[0].even


def test_the_zones_of_several_stations_are_not_the_ends_of_periods():
    zones = np.resize(["-05:00", "-06:00", "-07:00", "-08:00", "-09:00"], 240)
    assert ft.read(series(spelled(HOURS, "%F %R") + zones)).axes[0].labels.tz is not None
