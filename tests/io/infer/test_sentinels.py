import numpy as np
import pandas as pd
import pytest
import xarray as xr

import fasttucker as ft
from fasttucker.io.options import ReadOptions
from fasttucker.io.read import open_like
from tests.io.forms import dense, filled, gappy, hourly

GAPPY = gappy(hourly())
RNG = np.random.default_rng(0)
FORMS = {
    "wide": lambda frame: frame,
    "long": lambda frame: frame.melt(ignore_index=False, var_name="site").reset_index(),
    "array": lambda frame: frame.to_numpy(np.float32),
    "xarray": xr.DataArray,
    "entries": lambda frame: ft.Observations(np.argwhere(frame == frame), frame.stack()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("code", [-9999, -200, 99, 999.9, 6553.5, -999.25, 1e20])
def test_a_sentinel_is_missing_and_reported(form, code):
    given = form(GAPPY.fillna(code))
    with pytest.warns(ft.ReadWarning, match=f"took {GAPPY.isna().sum().sum()} values of"):
        data = ft.read(given)
    assert (len(data), data.values.max()) == (GAPPY.count().sum(), pytest.approx(GAPPY.max().max()))
    assert "for missing" in data.summary()["notes"][0]
    assert len(ft.read(given, sentinels=False)) == GAPPY.size


def test_each_variable_has_its_own_codes():
    frame = GAPPY.assign(pressure=np.resize(np.arange(999.0, 1030), len(GAPPY)), snow=np.nan)
    frame["flow"] = np.where(frame["s0"].isna(), np.nan, np.linspace(600, 2000, len(frame)))
    frame.iloc[5:9, 0] = np.nan
    given = frame.fillna({"s0": -200, "s1": 999, "snow": 999, "flow": -200})
    given.iloc[5:9, 0] = -8888
    np.testing.assert_array_equal(dense(ft.read(given)), frame)


@pytest.mark.parametrize(
    "values",
    [
        np.r_[RNG.exponential(2, 300).round(1), 0 * np.arange(900), 85, 85, 140.2],
        np.r_[RNG.normal(950, 5, 300).round(), np.zeros(50)],
        np.r_[RNG.uniform(0, 9, 300).round(1), np.full(50, 100)],
        np.r_[RNG.uniform(0, 980, 300).round(), np.full(50, 999)],
        np.r_[RNG.integers(1, 40, 300) + 0.99, np.full(5, 99.99)],
        np.r_[RNG.normal(20, 5, 300), 9999],
        RNG.choice([0, 5000], 300),
        RNG.choice([-1, 0, 1], 300),
        np.r_[RNG.uniform(2, 6, 300).round(1), np.full(40, 2000)],
        np.r_[RNG.uniform(2, 60, 300).round(2), np.full(12, 8888)],
        np.r_[RNG.uniform(2, 6, 100).round(1), np.full(300, 999)],
        np.r_[RNG.normal(0, 5, 300).round(1), np.full(12, -850)],
        np.r_[RNG.integers(0, 25, 300), -1, -1, -1, -2],
        np.r_[RNG.uniform(0, 25, 300).round(1), -1.2, -1.2, -1.2, -1.4],
        np.r_[RNG.uniform(0, 900, 300).round(1), np.full(200, -0.2)],
    ],
    ids=[
        *("storms", "shut down", "a ceiling", "saturated", "prices", "once", "on or off", "signs"),
        *("a heater", "eights", "the usual value", "the rent", "a light frost"),
        *("a frost in tenths", "an offset at night"),
    ],
)
def test_real_values_are_kept(values):
    assert len(ft.read(values)) == len(values)


def test_a_code_on_a_short_scale():
    assert len(ft.read(np.resize([1, 2, 3, 4, 5, 99], 60))) == 50


def test_integers_are_filled_with_integers():
    counts = np.arange(100, dtype=np.int16) % 30
    result = filled(np.where(counts == 4, np.int16(-9999), counts))
    assert result.dtype == np.int16
    np.testing.assert_array_equal(result[counts != 4], counts[counts != 4])
    assert sorted(result[counts == 4]) == [7, 7, 7, 8]


def test_new_data_has_the_fitted_codes_even_in_one_row():
    fitted = ft.read(hourly().assign(s0=GAPPY["s0"].fillna(-200)))
    row = pd.DataFrame({"s0": 3.5, "s1": -200.0}, GAPPY.index[-1:])
    assert open_like(row, ReadOptions(), fitted.axes, fitted.schema).data.values.tolist() == [3.5]


@pytest.mark.parametrize(("setting", "count"), [({"missing": 0}, 1), ({"sentinels": False}, 3)])
def test_new_data_has_the_fit_s_own_settings(setting, count):
    fitted = ft.read(GAPPY["s0"].to_numpy(), **setting)
    new = open_like(np.array([0, 1.5, -9999]), ReadOptions(), fitted.axes, fitted.schema)
    assert len(new.data) == count


def test_a_rare_code_is_found_in_a_large_array():
    values = RNG.normal(size=(100_000, 3))
    values[[7, 11], 1] = 9999
    assert len(ft.read(values)) == values.size - 2


@pytest.mark.parametrize("price", [1200, 999, 9999])
def test_a_dear_product_is_no_sentinel(price):
    prices = {"pen": 2, "pad": 5, "ink": 20, "mouse": 25, "laptop": price}
    rows = [
        (store, name, day, own if name == "laptop" else round(own * RNG.uniform(0.9, 1.1), 2))
        for store in ("north", "south")
        for name, own in prices.items()
        for day in pd.date_range("2023", periods=30)
    ]
    assert len(ft.read(pd.DataFrame(rows, columns=["store", "product", "date", "price"]))) == 300


@pytest.mark.parametrize(("rows", "code"), [([150], 9999), (range(40, 240), 9999.9)])
def test_a_lone_or_usual_code_beside_other_codes_is_one_too(rows, code):
    frame = hourly(columns=3) + np.array([0, 0, 1000])
    given = frame.copy()
    given.iloc[20:30, 0] = 99
    given.iloc[60:70, 1] = 999
    given.iloc[list(rows), 2] = code
    np.testing.assert_array_equal(dense(ft.read(given)), frame.where(given == frame))


@pytest.mark.parametrize("codes", [[-1], [-5], [-7, -8, -9], [-9.9], [-88.8]])
def test_a_repeated_negative_number_among_values_that_are_never_negative(codes):
    assert len(ft.read(np.r_[RNG.uniform(0, 80, 300).round(1), np.repeat(codes, 5)])) == 300


def test_minus_one_among_counts():
    assert len(ft.read(np.r_[RNG.poisson(3, 300), np.full(20, -1)])) == 300


@pytest.mark.parametrize("unit", [1e25, 1e100])
def test_varied_huge_numbers_are_no_fill_values(unit):
    assert len(ft.read(hourly() * [1, unit])) == 480
