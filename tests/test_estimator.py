import numpy as np
import pytest
from sklearn import datasets
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import fasttucker as ft
from fasttucker.completion import update
from tests.completion.planted import holed, rms, weather


@pytest.mark.parametrize("time", [True, False])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_it_is_a_scikit_learn_estimator(time):
    results = check_estimator(ft.Imputer(time=time, effort="fast"))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_rows_in_no_order_are_filled_alone_and_better_than_by_neighbours():
    truth = datasets.load_iris(as_frame=True).data.sample(frac=1, random_state=0)
    given = holed(truth, 0.2)
    given.iloc[-1] = np.nan
    imputer = ft.Imputer(time=False).set_output(transform="pandas").fit(given[:100])
    filled = imputer.transform(given[100:])
    assert filled.index.equals(truth.index[100:]) and filled.columns.equals(truth.columns)
    assert rms(filled - truth[100:]) < rms(
        KNNImputer().fit(given[:100]).transform(given[100:]) - truth[100:]
    )
    for row in (1, 7, 49):
        np.testing.assert_allclose(
            imputer.transform(given[100:].iloc[[row]]), filled.iloc[[row]], rtol=1e-3
        )


def test_it_works_in_a_pipeline_on_two_processes():
    frame = weather(days=10)
    imputer = ft.Imputer(model="interpolate", bounds={"a": (-50, 60)})
    scores = cross_val_score(
        make_pipeline(imputer, Ridge()), holed(frame.iloc[:, :3], 0.3), frame.d, cv=2, n_jobs=2
    )
    assert scores.min() > 0.97


@pytest.mark.parametrize("name", ["wine", "diabetes"])
def test_rows_are_filled_as_well_alone_as_in_the_fit(name):
    truth = np.random.default_rng(0).permutation(getattr(datasets, f"load_{name}")().data)
    hidden = np.random.default_rng(1).random(truth.shape) < 0.2
    given = np.where(hidden, np.nan, truth)
    imputer = ft.Imputer(time=False).fit(given)
    alone, fitted = (
        rms(((x - truth) / truth.std(axis=0))[hidden])
        for x in (imputer.transform(given), imputer.completer_.complete(given))
    )
    assert alone < 1.005 * fitted


@pytest.mark.parametrize("time", [True, False])
def test_it_fills_what_it_takes_for_missing(time):
    given = holed(weather(days=10).round(1)).fillna(-9999)
    imputer = ft.Imputer(time=time, effort="fast").fit(given)
    for rows in (given, given[:1] * 0 - 9999):
        assert imputer.transform(rows).min() > -100


def test_an_unknown_parameter_is_refused():
    assert ft.Imputer().set_params(rank=3).get_params()["rank"] == 3
    with pytest.raises(ValueError, match="no parameter 'nonsense'"):
        ft.Imputer().set_params(nonsense=1)


def test_new_rows_cost_nothing_for_the_fitted_ones(monkeypatch):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(400, 2)) @ rng.normal(size=(2, 6))
    table[rng.random(table.shape) < 0.1] = np.nan
    imputer = ft.Imputer(time=False, effort="fast").fit(table[20:])
    windows = []
    reindex = update.reindex

    def noting(batch, window, **options):
        windows.append(window)
        return reindex(batch, window, **options)

    monkeypatch.setattr(update, "reindex", noting)
    assert np.isfinite(imputer.transform(table[:20])).all()
    assert windows == [range(20)]
