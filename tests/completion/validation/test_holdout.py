"""Held-out gaps look like the real ones, and so the reported errors and intervals hold."""

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.completion.analysis.gaps import FAMILIES, FAMILY_OF_KIND, Queries
from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.completion.analysis.structure import survey
from fasttucker.completion.options import Options
from fasttucker.completion.validation.folds import Validation
from fasttucker.completion.validation.holdout import Holdouts, hide_like_gaps
from fasttucker.completion.validation.scores import Scores
from fasttucker.completion.validation.weights import fit_weights
from tests.completion.planted import entries, hide, holed, rms, seasonal, walks, weather


def validation_of(data, **options):
    options = Options(**options)
    structure = survey(data, options)[0]
    return Validation.of(
        Holdouts.like(SeriesIndex(data, {}), structure, "auto"), structure, options, 4
    )


def gaps(kind, shape, seed):
    rng, hidden = np.random.default_rng(seed), np.zeros(shape, bool)
    if kind == "cells":
        return rng.random(shape) < 0.2
    if kind == "ends":
        hidden[:60, 0] = hidden[-40:, 1] = True
    for start in (
        rng.choice(np.arange(30, shape[0] - 30, 30), 6, replace=False) if kind != "ends" else ()
    ):
        hidden[start : start + 16, rng.integers(shape[1]) if kind == "runs" else slice(None)] = True
    return hidden


KINDS = ["cells", "runs", "outages", "ends"]


@pytest.mark.parametrize("kind", KINDS)
def test_held_out_entries_lie_as_deep_in_the_same_kinds_of_gap(kind):
    truth = weather(stations=6).to_numpy()
    hidden = gaps(kind, truth.shape, 0)
    validation = validation_of(ft.read(np.where(hidden, np.nan, truth)))
    real = Queries(np.argwhere(hidden), validation.holdouts.known, validation.holdouts.gaps)
    assert FAMILIES[np.bincount(FAMILY_OF_KIND[real.kinds]).argmax()] == kind
    held = np.bincount(FAMILY_OF_KIND[validation.kinds], validation.relevance, 6) / len(
        validation.truth
    )
    np.testing.assert_allclose(
        held, np.bincount(FAMILY_OF_KIND[real.kinds], minlength=6) / len(real), atol=0.05
    )
    depth = np.concatenate([fold.queries.depth for fold in validation.folds])
    assert np.average(depth, weights=validation.relevance) == pytest.approx(
        real.depth.mean(), abs=0.5
    )
    for fold in validation.folds:
        assert len(fold.known.data) + len(fold.valid) == np.count_nonzero(~hidden)
        assert not set(fold.known.data.values) & set(fold.valid.values)


@pytest.mark.parametrize(
    ("kind", "mode"), [("random", None), ("fibres", 1), ("fibres", 2), ("blocks", 2)]
)
@pytest.mark.parametrize("observed", [0.2, 0.8])
def test_gaps_along_any_mode_are_found(kind, mode, observed):
    data = hide(entries(seasonal((12, 10, 120))), observed, kind, mode=mode, length=10)[0]
    assert validation_of(data).holdouts.pattern == (kind, mode)


@pytest.mark.parametrize("kind", KINDS)
def test_intervals_and_the_reported_error_hold(kind):
    covered, reported, true = [], [], []
    for seed in range(6):
        truth = weather(seed=seed).to_numpy()
        hidden = gaps(kind, truth.shape, seed)
        model = ft.Completer("interpolate").fit(np.where(hidden, np.nan, truth))
        low, high = model.interval(np.argwhere(hidden))
        covered.append(np.mean((low <= truth[hidden]) & (truth[hidden] <= high)))
        reported.append(model.report["validation"]["rmse"])
        true.append(rms(model.predict(np.argwhere(hidden)) - truth[hidden]))
    assert 0.85 < np.mean(covered) < 0.97
    assert rms(reported) == pytest.approx(rms(true), rel=0.25)


def test_intervals_widen_into_an_outage_and_lean_as_the_errors_do():
    given = weather(days=60).to_numpy(copy=True)
    given[gaps("outages", given.shape, 0)] = given[700:724] = np.nan
    low, high = ft.Completer("interpolate").fit(given).interval([[700, 0], [712, 0]])
    assert np.diff(high - low) > 0.3 * (high - low)[0]
    skewed = np.random.default_rng(0).exponential(1, (2000, 3)) + 100
    model, cells = ft.Completer("interpolate").fit(skewed), [[5, 0], [900, 2]]
    (low, high), middle = model.interval(cells), model.predict(cells)
    assert (high - middle > 1.5 * (middle - low)).all()


def test_few_runs_give_wider_symmetric_intervals():
    errors = np.random.default_rng(0).normal(0.5, 1, 3000)
    many, few = (
        Scores.of(errors, np.arange(3000) // x).at(np.array([-0.9, 0.9])) for x in (1, 1000)
    )
    np.testing.assert_allclose(many, [0.5 - 1.64, 0.5 + 1.64], atol=0.1)
    assert abs(few.sum()) < 0.1 and np.ptp(few) > 1.2 * np.ptp(many)


def test_weights_follow_each_variables_errors_whatever_their_units():
    rng = np.random.default_rng(0)
    validation = validation_of(
        entries(rng.normal(size=(20_000, 2))), variable_mode=1, unordered=[0]
    )
    sizes = np.array([[1, 2], [3e-6, 1e-6]])[validation.truth.indices[:, 1]]
    predicted = validation.truth.values[:, None] + sizes * rng.normal(size=sizes.shape)
    np.testing.assert_allclose(
        fit_weights(validation, predicted, None)[0], [[0.8, 0.2], [0.1, 0.9]], atol=0.05
    )


def test_hiding_like_the_gaps_of_outages_hides_whole_hours():
    given = weather().to_numpy(copy=True)
    given[gaps("outages", given.shape, 0)] = np.nan
    kept, hidden = hide_like_gaps(ft.read(given), 0.2, 0)
    assert 0.1 < len(hidden) / (len(kept) + len(hidden)) < 0.25
    assert np.isin(hidden.indices[:, 0], kept.indices[:, 0]).mean() < 0.05


@pytest.mark.parametrize("blank", [np.arange(720) % 2 == 1, np.arange(720) % 24 > 15])
def test_steps_that_are_never_observed_are_filled_about_as_well_as_by_lines(blank):
    truth = weather()
    given = truth.mask(np.tile(blank[:, None], 4))
    filled = ft.complete(given, interval=0.9)
    assert rms(filled[truth.columns] - truth) < 1.15 * rms(given.interpolate() - truth)
    assert truth.a.between(filled.a_low, filled.a_high)[blank].mean() > 0.7


def test_closed_hours_are_not_in_the_reported_error():
    given = holed(weather().between_time("09:00", "18:00"))
    assert ft.Completer("interpolate").fit(given).report["validation"]["rmse"] < 0.6


def test_no_fold_s_model_has_seen_the_levels_of_the_series_that_it_hides():
    """Each series has a level of its own, which nothing else predicts."""
    reported = actual = 0
    for rng in map(np.random.default_rng, range(3)):
        array = rng.normal(size=(10, 10, 1)) + np.sin(np.arange(200) / 4)
        array += rng.normal(0, 0.1, array.shape)
        train, test = hide(entries(array), 0.8, "fibres", seed=0, mode=2)
        completer = ft.Completer("bayes", progress=False).fit(train)
        reported += completer.report["validation"]["rmse"]
        actual += completer.score(test)["rmse"]
    assert reported / actual == pytest.approx(1.05, abs=0.17)


def test_a_table_s_empty_series_count_among_its_real_gaps():
    array = walks((12, 200)).cumsum(axis=0).T  # Neighbouring columns are alike.
    array[:, 5] = np.nan
    frame = pd.DataFrame(array, pd.date_range("2024", periods=200, freq="h")).add_prefix("at_")
    report = ft.Completer("interpolate", ordered=[0, 1]).fit(frame).report
    assert {x["kind"]: x["share"] for x in report["validation"]["gaps"]}["empty series"] > 0.9
