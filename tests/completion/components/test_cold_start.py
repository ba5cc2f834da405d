import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from tests.completion.planted import holed, rms, weather

QUICK = {"model": "interpolate", "effort": "fast"}


def test_a_series_with_no_values_gets_the_mean_of_the_others_and_one_with_few_its_own_level():
    truth = weather(stations=8)
    truth["b"] += 4
    given = truth.assign(a=np.nan, b=truth.b[::200])
    filled = ft.complete(given, **QUICK)
    np.testing.assert_allclose(filled.a, truth.iloc[:, 2:].mean(axis=1))
    assert rms(filled.b - truth.b) < 0.7


def test_the_intervals_of_an_empty_series_cover_over_all_the_series():
    truth, covered = weather(days=5, stations=12), []
    for name in truth:
        filled = ft.complete(truth.assign(**{name: np.nan}), interval=0.9, **QUICK)
        covered.append(truth[name].between(filled[f"{name}_low"], filled[f"{name}_high"]).mean())
    assert 0.85 < np.mean(covered) < 0.96


@pytest.mark.parametrize("by_label", [False, True])
def test_with_coordinates_a_station_is_filled_better_than_by_inverse_distance(by_label):
    rng = np.random.default_rng(0)
    places = rng.random((26, 2))
    apart = np.linalg.norm(places[:, None] - places, axis=2)
    truth = (
        weather(days=10, stations=26)
        + 5 * rng.normal(size=(240, 26)) @ np.linalg.cholesky(np.exp(-2 * apart)).T
    )
    given = holed(truth)
    given.iloc[:, :4] = np.nan
    features = {"variable": pd.DataFrame(places, truth.columns)[::-1]} if by_label else {1: places}
    filled = ft.complete(given, features=features, **QUICK)
    weights, others = apart[4:, :4] ** -2, given.iloc[:, 4:]
    inverse = (others.fillna(0).to_numpy() @ weights) / (others.notna().to_numpy() @ weights)
    assert rms((filled - truth).iloc[:, :4]) < rms(inverse - truth.iloc[:, :4])
