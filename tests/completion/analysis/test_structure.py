"""What `auto` finds in the entries, and that the user can override it."""

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.completion.analysis.structure import survey
from fasttucker.completion.options import Options
from fasttucker.data import synthetic
from tests.completion.planted import entries, fitted, hide, low_rank, rmse, seasonal, walks, weather


def surveyed(data):
    return survey(data, Options())[-1]


def test_only_the_ordered_mode_is_found():
    array = seasonal()
    shuffled = np.random.default_rng(0).permutation(array, axis=2)
    for values, ordered in ((array, (2,)), (array.T, (0,)), (shuffled, ())):
        structure = surveyed(hide(entries(values), 0.5)[0])
        assert (structure.ordered, structure.units.mode) == (ordered, None)


def test_time_may_span_two_modes():
    days_by_hours = walks((8, 30 * 12)).reshape(8, 30, 12).transpose(2, 0, 1)
    assert surveyed(hide(entries(days_by_hours), 0.5)[0]).axes[0] == (2, 0)


@pytest.mark.parametrize(
    "change", [lambda x: x * [[1], [1], [500], [1], [1]], lambda x: x + 100 * np.eye(5, 1)]
)
def test_a_mode_of_mixed_units_is_found(change):
    assert surveyed(entries(change(seasonal()))).units.mode == 1


def test_growth_over_time_is_not_mixed_units():
    assert surveyed(entries(seasonal() * 1.1 ** np.arange(96))).units.mode is None


def test_the_day_and_the_week_are_found():
    data = hide(entries(synthetic.traffic(zones=8, days=140)), 0.3)[0]
    assert fitted(data, "bayes", effort="fast", rank=2).report["lags"]["2"] == [1, 2, 24, 168]


def test_multiplicative_noise_gets_a_log_whose_bias_is_undone():
    logs = low_rank((25, 20, 15), 1) / 2
    noisy = np.exp(logs + np.random.default_rng(1).normal(0, 0.5, logs.shape))
    data, test = hide(entries(noisy), 0.6)
    predictor = fitted(data, "bayes", transform="log", rank=2)
    assert predictor.predict(test.indices).mean() == pytest.approx(test.values.mean(), rel=0.04)
    wide = hide(entries(np.exp(low_rank((25, 20, 15), 3, noise=0.02) / 2)), 0.5)[0]
    assert fitted(wide, "bayes").report["transform"] == "log"


def test_the_rank_grows_when_the_data_needs_it():
    data, test = hide(entries(low_rank((30, 30, 30), 22, noise=0.1)), 0.8)
    predictor = fitted(data, "bayes")
    assert predictor.report["rank"] >= 32 and rmse(predictor, test) < 0.12


def test_every_choice_can_be_overridden():
    choices = {
        "rank": 21,
        "transform": "sqrt",
        "variable_mode": 1,
        "scale_slices": True,
        "gaps": "blocks",
    }
    data = hide(entries(seasonal((4, 3, 60))), 0.7)[0]
    report = fitted(data, "bayes", lags={0: [2, 1]}, unordered=[2], sweeps=5, **choices).report
    assert {key: report[key] for key in choices} == choices
    assert (report["lags"], report["ordered_modes"]) == ({"0": [1, 2]}, [0])
    assert [errors["row"] for errors in report["validation"]["variables"]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "svd"}, "model must be one of"),
        ({"epochs": 3}, "epochs does not apply"),
        ({"model": "kabin", "sweeps": 3}, "sweeps does not apply"),
        ({"rank": 0}, "rank must be from 1"),
        ({"bounds": (2, 1)}, "bounds must be"),
        ({"ordered": [3]}, "mode in ordered"),
        ({"ordered": [1], "unordered": [1]}, "mode 1 is given as ordered"),
        ({"positions": {0: [3, 2, 1]}}, "3 rising numbers"),
        ({"lags": {0: [3]}}, "lag of mode 0"),
        ({"transform": "log"}, r"cannot take the value 0 at \(0, 0\)"),
        ({"device": "abacus"}, "not available"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(entries(np.arange(12.0).reshape(3, 4)), **options)


def test_an_array_its_transpose_and_its_frame_agree_when_the_level_jumps():
    """A 20-fold fall between two hours looks like a change of units."""
    rng = np.random.default_rng(0)
    level = np.arange(1200) % 150 / 45 + walks(1200) / 30
    truth = 20 * np.exp(
        level[:, None] + walks((12, 1200), 1).T / 40 + rng.normal(0, 0.05, (1200, 12))
    )
    hidden = (rng.random(truth.shape) < 0.1) | (rng.random((1200, 1)) < 0.05)
    given = np.where(hidden, np.nan, truth)
    assert len(survey(ft.read(given), Options())) == 2
    frame = pd.DataFrame(given, pd.date_range("2024", periods=1200, freq="h"))
    fills = (ft.complete(x, model="interpolate") for x in (given, given.T, frame))
    errors = [np.abs(np.asarray(x if len(x) > 12 else x.T) - truth)[hidden].mean() for x in fills]
    assert max(errors) < 1.05 * min(errors)


@pytest.mark.parametrize(
    ("array", "periods"),
    [
        (synthetic.traffic(zones=6, days=28), (24, 168)),
        (weather(days=40).to_numpy().T, (24,)),
        (walks((5, 600)), ()),
    ],
)
def test_cycles_are_found_and_none_is_made_up(array, periods):
    assert surveyed(hide(entries(array), 0.7)[0]).periods == periods


@pytest.mark.parametrize("seed", range(4))
def test_series_of_unlike_sizes_do_not_run_on_into_each_other(seed):
    rng = np.random.default_rng(seed)
    days = np.linspace(1, 2, 18) * rng.lognormal(0, 0.1, (30, 77, 1))
    assert all(
        0 not in axis for axis in surveyed(entries(days * rng.lognormal(0, 1, (30, 1, 1)))).axes
    )


def test_missing_days_join_days_and_opening_hours_but_missing_products_join_nothing():
    rng = np.random.default_rng(0)
    hidden = rng.random((12, 20, 1)) < 0.3
    sizes = rng.uniform(1, 3, (12, 1, 1))
    opening = np.sin(np.linspace(0.2, 2.5, 30))
    by_day = sizes * opening * rng.lognormal(0, 0.05, (12, 20, 1))
    weeks = np.exp(0.03 * rng.normal(size=(12, 20, 30)).cumsum(axis=2))
    by_product = sizes * weeks * rng.lognormal(0, 0.5, (20, 1))
    for array, axis in ((by_day, (1, 2)), (by_product, (2,))):
        assert surveyed(ft.read(np.where(hidden, np.nan, array))).axis == axis


def test_ratings_given_in_a_few_sittings_join_no_months_to_films():
    rng = np.random.default_rng(0)
    sittings = rng.integers((300, 200), size=(600, 2)).repeat(30, axis=0)
    films = rng.integers(5000, size=len(sittings))
    ratings = np.rint(3 + np.sin(films / 300) + rng.normal(0, 0.7, len(films)))
    data = ft.Observations(np.column_stack([sittings, films]), ratings)
    assert surveyed(data).axes == ((2,),)
