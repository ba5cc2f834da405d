import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.data import synthetic
from tests.completion.planted import holed, rms, weather

QUICK = {"model": "interpolate", "effort": "fast"}


def test_forecasts_beat_the_last_day_and_week_and_their_intervals_cover():
    truth = synthetic.traffic(zones=4, days=35)
    given = np.where(np.random.default_rng(0).random(truth.shape) < 0.1, np.nan, truth)
    model, found = ft.Completer(**QUICK).fit(given[..., :672], time=2), []
    for now in range(672, 840, 21):
        values, low, high = model.forecast(6, interval=0.9)
        actual, *repeats = (truth[..., now - back :][..., :6] for back in (0, 24, 168))
        found.append(
            [(low <= actual) & (actual <= high), *(x - actual for x in (values, *repeats))]
        )
        model.update(given[..., now : now + 21])
    covered, ours, day, week = np.swapaxes(found, 0, 1)
    assert 0.83 < covered.mean() < 0.96
    assert rms(ours) < 0.95 * min(rms(day), rms(week))


@pytest.mark.parametrize("model", ["interpolate", "cp"])
def test_blank_rows_future_labels_and_forecasts_are_one_thing(model):
    truth = weather()
    blank = holed(truth)
    blank[-12:] = np.nan
    options = {"epochs": 60, "lr": 0.03, "rank": 3} if model == "cp" else {}
    fitted = ft.Completer(model, **options).fit(blank[:-12])
    future = fitted.forecast(12)
    assert rms(future - truth[-12:]) < 0.5 * truth.std().mean()
    pd.testing.assert_frame_equal(fitted.complete(blank)[-12:], future, check_freq=False)
    assert fitted.predict([(future.index[5], "b")]) == pytest.approx(future.b.iloc[5])
    if model != "cp":  # A network's start depends on its number of rows.
        np.testing.assert_allclose(ft.complete(blank, model=model)[-12:], future)


def test_blank_rows_at_the_start_follow_the_cycle_and_are_in_the_reported_error():
    truth = weather(seed=3)
    given = truth.copy()
    given[:24] = np.nan
    model = ft.Completer(**QUICK).fit(given)
    assert np.corrcoef(model.complete(given).a[:24], truth.a[:24])[0, 1] > 0.8
    assert model.report["validation"]["rmse"] > 1


def test_a_forecast_needs_time_and_whole_steps():
    table = np.random.default_rng(0).normal(size=(40, 5))
    with pytest.raises(ValueError, match="needs a time mode"):
        ft.Completer(**QUICK).fit(table).forecast(2)
    with pytest.raises(ValueError, match="`steps` must be at least 1"):
        ft.Completer(**QUICK).fit(table, time=0).forecast(0)
