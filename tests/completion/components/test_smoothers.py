import numpy as np
import pytest

from fasttucker.completion.analysis.gaps import Gaps, Queries
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.components.smoothers import (
    AcrossFibres,
    AlongSeries,
    fit_along_series,
    row_covariance,
)
from fasttucker.data.observations import Observations
from tests.completion.planted import entries, walks

TERMS = np.array([[1e-12, 0.1, 0.9, 0.5, 1.1, -0.1, 0.05], [0.01, 0.3, 2, 1, 0.4, 0.6, 0.3]])


def check_against_dense_kriging(smoother, known, queries, covariance, noise):
    indices, values = known.data.indices, known.data.values
    inverse = np.linalg.inv(covariance(indices, indices) + np.diag(noise))
    predict, errors = smoother.condition(known, values)
    np.testing.assert_allclose(
        predict(Queries(queries, known, Gaps())),
        covariance(queries, indices) @ inverse @ values,
        atol=1e-8,
    )
    np.testing.assert_allclose(errors, inverse @ values / inverse.diagonal(), atol=1e-8)


@pytest.mark.parametrize("axis", [(2,), (1, 2)])
def test_series_are_kriged_exactly(axis):
    everything = entries(walks((2, 4, 15)))
    data = everything.split(0.4, 0.6)[0]
    data = data.take(data.indices[:, 1] != 1)
    positions = np.cumsum(np.random.default_rng(0).uniform(0.2, 2, 15))

    def covariance(a, b):
        times = [positions[x[:, 2]] if axis == (2,) else 15 * x[:, 1] + x[:, 2] for x in (a, b)]
        apart, terms = np.abs(np.subtract.outer(*times))[..., None], TERMS[a[:, 0], None]
        together = (a[:, None] == b)[..., : axis[0]].all(axis=2)
        return together * (terms[..., 3:6] * np.exp(-terms[..., :3] * apart)).sum(axis=2)

    smoother, noise = AlongSeries(axis, Variables(0, 2), TERMS), TERMS[data.indices[:, 0], 6]
    check_against_dense_kriging(
        smoother, SeriesIndex(data, {2: positions}), everything.indices, covariance, noise
    )


def test_nearly_whole_fibres_are_kriged_exactly():
    rng = np.random.default_rng(0)
    everything, root = entries(rng.normal(size=(12, 9))), rng.normal(size=(9, 20))
    data = everything.take(rng.random(108) < 0.85)

    def covariance(a, b):
        return (a[:, :1] == b[:, 0]) * (root @ root.T)[np.ix_(a[:, 1], b[:, 1])]

    smoother, known = AcrossFibres(1, root @ root.T), SeriesIndex(data, {})
    check_against_dense_kriging(
        smoother, known, everything.indices, covariance, np.zeros(len(data))
    )


def test_fibres_are_kriged_exactly_and_opposite_rows_are_found():
    rng = np.random.default_rng(0)
    everything = entries(rng.normal(size=(150, 1)) * [1, -1, 2, 0] + rng.normal(0, 0.3, (150, 4)))
    data = everything.take(rng.random(600) < 0.6)
    starts = np.searchsorted(data.indices[:, 0], np.arange(151))
    rows = row_covariance(data.indices[:, 1], data.values, np.unique(starts), 4)
    assert rows[0, 1] < -0.5 and rows[0, 2] > 1

    def covariance(a, b):
        return (a[:, :1] == b[:, 0]) * rows[np.ix_(a[:, 1], b[:, 1])]

    noise = np.zeros(len(data))
    check_against_dense_kriging(
        AcrossFibres(1), SeriesIndex(data, {}), everything.indices, covariance, noise
    )


@pytest.mark.parametrize(("noise", "best"), [(0, 0.5**0.5), (3, 3.28)])
def test_the_fitted_covariance_nears_the_best_error(noise, best):
    data = entries(walks((4, 1000)) + np.random.default_rng(1).normal(0, noise, (4, 1000)))
    known = SeriesIndex(data, {})
    smoother = fit_along_series(known, data.values, (1,), Variables(), ordered=True)
    assert smoother.condition(known, data.values)[1].std() == pytest.approx(best, rel=0.04)


def test_linear_interpolation_is_numpys_even_where_flat_keys_overflow():
    size, steps, values = 2**30, [2, 3, 9], [1.0, -1, 5]
    data = Observations([[size - 1, 7, size - 2, t] for t in steps], values, (size, size, size, 12))
    queries = np.array([[size - 1, 7, size - 2, t] for t in range(12)] + [[size - 1, 8, 0, 3]])
    found = SeriesIndex(data, {}).interpolate((3,), queries, flat_ends=True)
    np.testing.assert_allclose(found, [*np.interp(range(12), steps, values), np.nan])
