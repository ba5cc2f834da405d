"""Quality floors for whole fits on made-up data, and awkward values."""

import pickle

import numpy as np
import pytest

from fasttucker import Completer
from fasttucker.completion.components import bayes
from fasttucker.completion.options import NETWORKS
from fasttucker.data.observations import Observations
from tests.completion.planted import entries, fitted, hide, low_rank, rmse, seasonal, walks

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
STATISTICAL = ("auto", "bayes", "interpolate")


@pytest.mark.parametrize("shape", [(60, 50), (20, 15, 12), (8, 7, 9, 6), (5, 4, 5, 4, 3, 4)])
def test_a_planted_tensor_is_recovered_to_its_noise(shape):
    data, test = hide(entries(low_rank(shape, 3, noise=0.1)), 0.5)
    assert rmse(fitted(data), test) < 0.13


def test_a_noiseless_tensor_is_recovered_and_its_extremes_are_no_suspects():
    data, test = hide(entries(low_rank((20, 18, 16), 2)), 0.4)
    predictor = fitted(data)
    assert rmse(predictor, test) < 0.01 and predictor.report["suspect_count"] == 0


@pytest.mark.parametrize("model", ["auto", "interpolate"])
@pytest.mark.parametrize("gaps", ["random", "blocks"])
def test_where_lines_are_the_best_guess_we_match_them(model, gaps):
    array = walks((4, 1500))
    data, test = hide(entries(array), 0.7, gaps, length=6)
    gappy = np.full(array.shape, np.nan)
    gappy[*data.indices.T] = data.values
    steps = np.arange(1500)
    lines = np.array([np.interp(steps, steps[~np.isnan(x)], x[~np.isnan(x)]) for x in gappy])
    assert rmse(fitted(data, model), test) < 1.02 * np.sqrt(
        np.mean((lines - array)[*test.indices.T] ** 2)
    )


@pytest.mark.parametrize("model", ["auto", "interpolate"])
def test_trends_continue_past_the_ends(model):
    rng = np.random.default_rng(0)
    slopes = rng.normal(size=(20, 1))
    data = entries(100 + slopes * np.arange(30) + rng.normal(0, 0.02, (20, 30)))
    ends = (data.indices[:, 0] % 2 == 0) & (np.abs(data.indices[:, 1] - 14.5) > 12)
    assert rmse(fitted(data.take(~ends), model), data.take(ends)) < 0.3


def test_a_correction_helps_a_papers_model():
    data, test = hide(entries(50 + walks((6, 4, 150))), 0.7)
    plain, corrected = (fitted(data, "costco", epochs=3, correction=on) for on in (False, True))
    assert rmse(corrected, test) < min(1.2, rmse(plain, test) / 3)


@pytest.mark.parametrize("wild", [1234, -1234])
def test_wild_readings_are_listed_and_spoil_nothing(wild):
    data, test = hide(entries(seasonal()), 0.7)
    spoilt = np.where(np.arange(len(data)) < 10, wild + np.arange(len(data)), data.values)
    clean, predictor = fitted(data), fitted(data.with_values(spoilt))
    assert sorted(x["index"] for x in predictor.report["suspects"]) == sorted(
        data.indices[:10].tolist()
    )
    assert clean.report["suspects"] == [] and rmse(predictor, test) < 1.1 * rmse(clean, test)
    assert predictor.interval(test.indices, 0.999)[0].min() >= 0


def test_an_event_is_kept_and_a_stuck_sensor_is_not():
    array = seasonal()
    array[0, 0, 20:26] += [30, 60, 80, 75, 50, 25]
    array[1, 1, 40:44] = 99
    suspects = Completer("interpolate").fit(array, sentinels=False).report["suspects"]
    assert sorted(x["index"] for x in suspects) == [[1, 1, t] for t in range(40, 44)]


@pytest.mark.parametrize("model", ["auto", "interpolate", "costco"])
def test_intervals_cover_and_widen_with_the_noise(model):
    clean = seasonal((10, 8, 120), noise=0)
    noise = np.where(np.arange(10) < 5, 0.5, 2.5)[:, None, None]
    data, test = hide(
        entries(10 + clean + noise * np.random.default_rng(1).normal(size=clean.shape)), 0.6
    )
    predictor = fitted(data, model, **({"epochs": 15, "lr": 0.01} if model in NETWORKS else {}))
    for level in (0.5, 0.9):
        low, high = predictor.interval(test.indices, level)
        assert ((low <= test.values) & (test.values <= high)).mean() == pytest.approx(
            level, abs=0.05
        )
    noisy = test.indices[:, 0] >= 5
    assert (high - low)[noisy].mean() > 1.5 * (high - low)[~noisy].mean()


def test_intervals_are_wider_in_long_gaps():
    data, test = hide(entries(walks((10, 800))), 0.7, "blocks", length=20)
    data, single = data.split(0.95, 0.05)
    predictor = fitted(data, "interpolate")
    widths = []
    for part in (single, test):
        low, high = predictor.interval(part.indices)
        assert 0.82 < ((low <= part.values) & (part.values <= high)).mean() < 0.97
        widths.append((high - low).mean())
    assert widths[1] > 2 * widths[0]


def test_bounds_hold_and_default_to_each_variables_sign():
    array = np.stack([(seasonal()[:, 0] - 11).clip(0), 100 * (seasonal()[:, 1] - 11)], axis=1)
    data, test = hide(entries(array), 0.5)
    low, _ = fitted(data, variable_mode=1).interval(test.indices)
    assert low[test.indices[:, 1] == 0].min() == 0 > low[test.indices[:, 1] == 1].min()
    predictor = fitted(data, "interpolate", bounds=(-1, 2))
    results = np.array([predictor.predict(test.indices), *predictor.interval(test.indices)])
    assert (results.min(), results.max()) == (-1, 2)


@pytest.mark.parametrize("model", ["auto", "cp"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-9, 0), (1e9, 0), (1, 1e9), (1, -12), (1e100, 0)])
def test_units_do_not_matter(model, scale, shift):
    data, test = hide(entries(seasonal((5, 4, 48)) * scale + shift), 0.7)
    assert rmse(fitted(data, model), test) / scale < 0.5


@pytest.mark.parametrize("model", STATISTICAL)
def test_variables_keep_their_own_units_even_if_constant_or_absent(model):
    units = np.array([1e-9, 1, 1e9, 0, 1])
    data, test = hide(entries(seasonal() * units[:, None]), 0.7)
    predictor = fitted(data.take(data.indices[:, 1] < 4), model)
    for row, unit in enumerate(units[:4]):
        assert (
            rmse(predictor, test.take(test.indices[:, 1] == row))
            <= (1.1 if model == "interpolate" else 0.45) * unit
        )
    assert np.isfinite(predictor.interval(test.indices)).all()


@pytest.mark.parametrize("model", ["auto", "bayes", "interpolate", "cp", "costco"])
def test_an_empty_row_gets_its_neighbours_or_the_average(model):
    array = np.linspace(1, 9, 40)[:, None, None] * np.random.default_rng(0).uniform(1, 2, (1, 8, 6))
    data = entries(array)
    between, unseen = data.indices[:, 0] == 35, data.indices[:, 1] == 7
    options = {"lr": 0.01, "epochs": 60} if model in NETWORKS else {}
    predictor = fitted(data.take(~between & ~unseen), model, unordered=[1, 2], **options)
    near = data.take(between & ~unseen)
    assert rmse(predictor, near) < 0.1 * near.values.mean()
    average = array[:, :7].mean(axis=1).ravel()
    assert np.abs(predictor.predict(data.indices[unseen]) / average - 1).mean() < 0.15


@pytest.mark.parametrize("seed", range(24))
def test_small_odd_tensors_give_finite_bounded_results_that_survive_saving(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 7, 25], rng.integers(2, 5))
    count = rng.choice([1, 3, 6, 12, 60, 200])
    kinds = (
        np.zeros(count),
        rng.poisson(0.2, count),
        rng.standard_cauchy(count),
        rng.lognormal(0, 8, count),
    )
    data = Observations(rng.integers(shape, size=(count, len(shape))), kinds[seed % 4], shape)
    ordered = [0] if seed % 5 < 2 else []
    predictor = fitted(data, STATISTICAL[seed % 3], ordered=ordered)
    queries = rng.integers(shape, size=(50, len(shape)))
    low, high = predictor.interval(queries)
    predicted = predictor.predict(queries)
    assert np.isfinite([low, high]).all() and (low <= predicted).all() and (predicted <= high).all()
    assert np.abs(predicted).max() <= 4 * np.abs(data.values).max()
    loaded = pickle.loads(pickle.dumps(predictor))
    np.testing.assert_array_equal(loaded.interval(queries), (low, high))


@pytest.mark.parametrize("model", ["bayes", "ncf"])
def test_a_negative_value_is_never_logged_even_when_it_is_held_out(model):
    data = entries(np.exp(low_rank((25, 20, 15), 3, noise=0.02) / 2))
    options = {"epochs": 1} if model in NETWORKS else {"robust": False}
    assert fitted(data, model, gaps="random", **options).report["transform"] in ("log", "log1p")
    held = fitted(data, model, gaps="random", **options).held_out[0][0]
    data = data.with_values(np.where(data.values == held, -0.5, data.values))
    predictor = fitted(data, model, gaps="random", **options)
    assert -0.5 in predictor.held_out[0] and predictor.report["transform"] == "none"


def test_kept_samples_have_a_size_limit(monkeypatch):
    monkeypatch.setattr(bayes, "_KEPT_BYTES", 40_000)
    (blend,) = fitted(entries(seasonal()), "bayes", rank=32).predictor.blends
    assert 10_000 < blend.components["bayes"].base.table.nbytes < 42_000


@pytest.mark.parametrize("model", ["interpolate", "costco"])
@pytest.mark.parametrize("dtype", [np.int64, np.int16])
def test_queries_are_checked(model, dtype):
    predictor = fitted(
        entries(seasonal((3, 3, 9))), model, **({"epochs": 1} if model in NETWORKS else {})
    )
    assert predictor.predict(np.zeros((0, 3), dtype)).shape == (0,)
    with pytest.raises(IndexError, match=r"index 9 .*mode 2"):
        predictor.predict(np.array([[0, 0, 9]], dtype))
    with pytest.raises(ValueError, match="level"):
        predictor.interval([[0, 0, 0]], 90)


def test_a_wild_reading_at_the_peak_of_a_cycle_does_not_pass_for_an_event():
    rng, hours = np.random.default_rng(0), np.arange(1000)[:, None]
    values = (
        20 + np.sin(2 * np.pi * hours / 24) * [3, 4, 5, 6, 7, 8] + rng.normal(0, 0.3, (1000, 6))
    )
    values[[116, 333, 980], [0, 1, 2]] = 4321.5
    model = fitted(values, "interpolate", effort="fast", time=[0], variable_mode=1)
    assert model.report["suspect_count"] == 3
