"""What single components add, and that a new one needs no edit elsewhere."""

import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.completion import components
from fasttucker.completion.components.protocol import Candidate
from fasttucker.completion.options import EFFORTS
from fasttucker.kernels.cpu.bayes import surroundings as kernels
from tests.completion.model_files.make import FOLDER
from tests.completion.planted import (
    entries,
    fitted,
    hide,
    holed,
    low_rank,
    rms,
    rmse,
    seasonal,
    walks,
    weather,
)


@dataclass
class Oracle:
    """Knows that every value is its row's square."""

    @classmethod
    def fit(cls, search):
        return Candidate(
            search.validation.truth.indices[:, 0] ** 2.0, lambda *_: cls(), lambda _: cls()
        )

    def predict(self, queries):
        return queries.indices[:, 0] ** 2.0


def test_a_new_component_is_one_class_and_its_name(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, f"{components.__name__}.oracle", sys.modules[__name__])
    monkeypatch.setitem(components.REGISTRY, "oracle", "oracle.Oracle")
    monkeypatch.setitem(components.STAGES, "interpolate", ("local oracle linear",))
    truth = pd.DataFrame(np.arange(60.0)[:, None] ** 2 * np.ones(3))
    ft.Completer("interpolate").fit(holed(truth)).save(tmp_path / "model")
    model = ft.Completer.load(tmp_path / "model")
    assert model.report["blend"]["oracle"] > 0.95
    np.testing.assert_allclose(model.complete(holed(truth)), truth, atol=1e-6)


def test_the_default_model_predicts_without_torch():
    script = "import sys, fasttucker as ft; ft.Completer.load(sys.argv[1]).interval([[0, 0]]); "
    script += "print('torch' in sys.modules)"
    path = FOLDER / "version1" / "positions.safetensors"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "False\n"


def test_a_long_outage_follows_the_day_better_than_the_mean_by_hour():
    frame, rng = weather(days=90, stations=2), np.random.default_rng(0)
    sun = np.sin(2 * np.pi * (np.arange(2160) - 6) / 24).clip(0)
    frame["solar"] = sun * np.linspace(200, 900, 2160) * rng.uniform(0.8, 1, 90).repeat(24)
    given = holed(frame, 0.03)
    given.iloc[240:288] = given.iloc[1800:1848] = np.nan
    by_hour, out = given.solar.groupby(given.index.hour).transform("mean"), given.isna().all(axis=1)
    filled = ft.complete(given, model="interpolate")
    assert rms((filled.solar - frame.solar)[out]) < 0.5 * rms((by_hour - frame.solar)[out])


def test_the_learned_predictor_finds_what_no_linear_one_can(threads):
    """The second series repeats the first one's changes an hour later, and steps are held."""
    rng = np.random.default_rng(0)
    levels = (rng.normal(size=(3001, 3)) * (rng.random((3001, 3)) < 0.2)).cumsum(axis=0)
    truth = pd.DataFrame(np.hstack([levels[1:], levels[:-1]]) + rng.normal(0, 0.02, (3000, 6)))
    given, fills = holed(truth), []
    for count in (1, 2):
        threads(count)
        model = ft.Completer(rank=4).fit(given)
        fills.append(model.complete(given))
    pd.testing.assert_frame_equal(*fills, check_exact=True)
    assert model.report["blend"]["learned"] > 0.6
    assert rms(fills[0] - truth) < 0.8 * rms(ft.complete(given, effort="fast") - truth)


def test_the_features_are_the_gaussian_conditional_means():
    rng, side = np.random.default_rng(0), kernels.PARTNERS + 1
    filled, distances = walks((side, 40)).astype(np.float32), np.zeros((side, 40), np.uint8)
    distances[[2, 5, 12], 20] = 1
    roots = rng.normal(size=(kernels.COVARIANCES, side, 30))
    covariances = np.tile((roots @ roots.swapaxes(1, 2)).astype(np.float32), (side, 1, 1, 1))
    partners, shifts = (
        np.tile(np.arange(12, dtype=np.int32), (side, 1)),
        np.array([-8, 8, 0, 0, 0, 30]),
    )
    out, room = (
        np.zeros((1, kernels.DIFFERENCES + kernels.PLAIN), np.float32),
        np.zeros((16, 16), np.float32),
    )
    tables = filled, distances, partners, covariances, np.zeros(side, np.float32), shifts
    kernels.describe(*tables, np.array([[12, 20, 19, 23]]), np.array([0.5]), out, room)
    line, present = 0.75 * filled[:, 19] + 0.25 * filled[:, 23], np.delete(np.arange(12), [2, 5])
    for kind, matrix in enumerate(covariances[0].astype(np.float64)):
        weights = np.linalg.solve(matrix[np.ix_(present, present)], matrix[present, 12])
        expected = line[12] + weights @ (filled[:, 20] - line)[present] - 0.5
        assert out[0, 4 + kind] == pytest.approx(expected, abs=1e-4)
    assert out[0, kernels.TELLING + 14] == pytest.approx(filled[12, 12] - 0.5)
    assert out[0, kernels.DIFFERENCES + kernels.COVARIANCES :][:6].tolist() == [1, 1, 0, 0, 0, 0]


def test_one_chain_that_goes_astray_does_not_move_the_fills():
    truth = low_rank((12, 14, 10), 2, noise=0.05)
    model = fitted(hide(entries(truth), 0.7)[0], "bayes", rank=4, correction=False)
    posterior = model.predictor.blends[0].components["bayes"].base
    cells = entries(truth).indices
    table = posterior.table.copy()
    table[:, :4] *= 3
    moved = replace(posterior, table=table).predict(cells) - posterior.predict(cells)
    assert rms(moved) < 0.02


def test_large_data_with_few_long_gaps_is_learned_on_the_folds_that_it_has(monkeypatch):
    monkeypatch.setitem(EFFORTS, "normal", EFFORTS["normal"]._replace(learned_rows=100))
    train, test = hide(entries(seasonal((8, 8, 120))), 0.8, "fibres", mode=2)
    assert rmse(fitted(train), test) < 0.5 * test.values.std()
