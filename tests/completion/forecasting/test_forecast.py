import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.completion.forecasting import forecast
from fasttucker.data import synthetic
from fasttucker.kernels.cpu.bayes.smoothing import running_means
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


def cycles(steps=600, seed=0):
    rng, hours = np.random.default_rng(seed), np.arange(steps)[:, None]
    return 20 + np.sin(2 * np.pi * hours / 24) * [3, 4, 5, 6] + rng.normal(0, 0.3, (steps, 4))


def test_many_quiet_series_do_not_spoil_the_busy_ones():
    rng, hours = np.random.default_rng(0), np.arange(864)
    rush = np.exp(np.sin(2 * np.pi * hours / 24) * np.where(hours // 24 % 7 < 5, 1.5, -0.5))
    sizes = rng.lognormal(0, 1.3, 14)
    rates = np.einsum("i,j,t->ijt", sizes, sizes, rush)
    counts = rng.poisson(rates).astype(float)
    counts[counts == 0] = np.nan
    values = ft.Completer(**QUICK).fit(counts[..., :-24], time=2).forecast(24)
    # The mean of the five weeks would be a tenth above the true rate's error.
    seen, actual = np.isfinite(counts[..., -24:]), counts[..., -24:]
    assert rms((values - actual)[seen]) < 1.08 * rms((rates[..., -24:] - actual)[seen])


@pytest.mark.parametrize("ago", [10, 300])
def test_a_jump_in_level_is_carried_on(ago):
    truth = cycles()
    truth[-24 - ago :, 0] += 40
    values = ft.Completer(**QUICK).fit(truth[:-24], time=0).forecast(24)
    assert rms((values - truth[-24:])[:, 0]) < 1


def test_a_flood_that_has_ebbed_is_not_a_jump():
    truth = cycles()
    truth[450:, 0] += 40 * 0.9 ** np.arange(150)
    values = ft.Completer(**QUICK).fit(truth[:-24], time=0).forecast(24)
    assert rms((values - truth[-24:])[:, 0]) < 2


def test_a_meter_goes_on_rising_after_its_reset():
    truth = cycles().cumsum(axis=0)
    truth[-60:, 0] -= truth[-61, 0]
    model = ft.Completer(**QUICK).fit(truth[:-72], time=0).update(truth[-72:-24])
    assert rms(model.forecast(24) - truth[-24:]) < 5  # It rises by 20 a step.


def test_forecasters_outlast_a_few_updates_and_depend_on_the_entries_alone(monkeypatch, tmp_path):
    truth, fitted, fit_bucket = cycles(), [], forecast.DirectForecaster
    monkeypatch.setattr(forecast, "DirectForecaster", lambda *x: fitted.append(1) or fit_bucket(*x))
    model = ft.Completer(**QUICK).fit(truth[:580], time=0)
    before, count = model.forecast(3), len(fitted)
    after = model.update(truth[580:586]).forecast(3)
    assert len(fitted) == count > 0
    assert rms(after - truth[586:589]) < 0.5 < rms(after - before)
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        ft.Completer.load(tmp_path / "model.safetensors").forecast(3), after
    )

    count = len(fitted)
    model.update(ft.Observations([[100, 0]], [21.0], (586, 4))).forecast(3)
    assert len(fitted) > count


@pytest.mark.parametrize("lag", [1, 7])
def test_running_means_match_a_naive_sum(lag):
    rng = np.random.default_rng(0)
    values, fallback = rng.normal(size=(2, 60, 19)).astype(np.float32)
    values[rng.random(values.shape) < 0.5] = np.nan
    found = np.empty_like(values)
    running_means(values, np.float32(0.6), *np.zeros((2, lag, 19), np.float32), fallback, found)
    for row in range(60):
        past = values[row::-lag].astype(np.float64)
        weights = 0.6 ** np.arange(len(past))[:, None] * np.isfinite(past)
        spare = 0.02 * np.maximum(1 - weights.sum(axis=0), 0)
        total = np.nansum(weights * past, axis=0) + spare * fallback[row]
        np.testing.assert_allclose(found[row], total / (weights.sum(axis=0) + spare), atol=1e-5)


def test_stations_sorted_by_size_are_not_taken_for_days():
    hours = np.arange(486)
    truth = np.arange(1, 5)[:, None] * 10 + 4 * np.cos(2 * np.pi * hours / 24 + 3)
    truth += np.random.default_rng(0).normal(0, 0.1, truth.shape)
    model = ft.Completer(**QUICK).fit(truth[:, : -6 - 12], time=1)
    assert model.report["time_axis"] == [1]
    assert rms(model.forecast(6) - truth[:, -18:-12]) < 0.5


@pytest.mark.parametrize("life", [600, 60])
def test_a_steady_trend_with_gaps_is_carried_on(life):
    truth = cycles()
    truth[:, 0] -= 2 * np.arange(600)
    given = np.where(np.random.default_rng(1).random(truth.shape) < 0.2, np.nan, truth)[:-24]
    given[: 600 - life, 0] = np.nan
    values = ft.Completer(**QUICK).fit(given, time=0).forecast(24)
    assert rms((values - truth[-24:])[:, 0]) < (1 if life == 600 else 12)  # It falls by 48.


def test_a_dozen_steps_do_not_run_away():
    errors = []
    for seed in range(8):
        truth = np.random.default_rng(seed).normal(size=(18, 3)).cumsum(axis=0)
        values = ft.Completer(**QUICK).fit(truth[:12], time=0).forecast(6)
        errors.append([values - truth[12:], truth[11] - truth[12:]])
    ours, last = np.swapaxes(errors, 0, 1)
    assert rms(ours) < 1.1 * rms(last)


def test_rare_counts_keep_their_total():
    counts = np.random.default_rng(0).poisson(0.05, (500, 30)).astype(float)
    values = ft.Completer(**QUICK).fit(counts, time=0).forecast(6)
    assert values.mean() == pytest.approx(0.05, rel=0.2)
