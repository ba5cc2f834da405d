"""A model that lives on: drift, faults in arriving data, and what an update says of them."""

import functools
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.training.gibbs_priors import stationary
from tests.completion.model_files.make import FOLDER
from tests.completion.planted import holed, rms, weather

TRUTH = weather(days=45, stations=4)


@functools.cache
def _pickled(column):
    kinds = {"sky": "category"} if column == "sky" else None
    return pickle.dumps(ft.Completer(effort="fast", kinds=kinds).fit(holed(readings(column)[:720])))


def readings(column=None):
    """The stations, and perhaps a column of another kind."""
    rng, frame = np.random.default_rng(0), TRUTH.copy()
    others = {
        "plant": 500 + 3 * frame.a,
        "wind_dir": rng.normal(0, 15, len(frame)).cumsum() % 360,
        "meter": (frame.a + 20).cumsum(),
        "sky": pd.Categorical(np.where(frame.a > 15, "clear", "cloudy")),
    }
    return frame.assign(**{column: others[column]}) if column else frame


def fitted(column=None):
    return pickle.loads(_pickled(column))


def entries(completer):
    return completer.report["data"]["entries"]


def update_daily(completer, frame, **options):
    for _, day in frame.resample("D"):
        completer.update(day, **options)
    return completer


def drifting(speed):
    return TRUTH + speed * np.outer((np.arange(len(TRUTH)) - 720).clip(0), [-2, 1, 0, 3]) / 100


@pytest.mark.parametrize("speed", [0.3, 1, 10])
@pytest.mark.parametrize("hours", [4, 8, 24, 200])
def test_series_that_drift_apart_are_filled_no_worse_than_by_lines(speed, hours):
    truth = drifting(speed)[-200:]
    given = holed(truth, 0.15, seed=2)
    completer = fitted()
    batches = [given[at : at + hours] for at in range(0, 200, max(hours, 12))]
    lines = pd.concat(x.interpolate().bfill() for x in batches)
    fills = pd.concat(completer.complete(x) for x in batches)
    own, rival = (np.abs(x - truth)[lines.notna()].sum(axis=None) for x in (fills, lines))
    assert own < 1.1 * rival


def test_intervals_cover_far_past_the_fit_although_the_noise_has_grown():
    truth = TRUTH[960:] + np.random.default_rng(0).normal(0, 1, (120, 4))
    given = holed(truth, 0.25)
    completer = fitted()
    filled = pd.concat(completer.complete(x, interval=0.9) for _, x in given.resample("D"))
    covered = [
        truth[x].between(filled[f"{x}_low"], filled[f"{x}_high"])[given[x].isna()] for x in truth
    ]
    assert 0.8 < np.concatenate(covered).mean() < 0.97


def test_weights_and_intervals_follow_the_arriving_errors():
    truth = drifting(1) + np.random.default_rng(0).normal(0, 1, TRUTH.shape)
    given = holed(truth)
    completer = update_daily(fitted(), given[720:], refit=False)
    cells = np.argwhere(given.isna())
    cells = cells[cells[:, 0] >= 840]
    actual, (low, high) = truth.to_numpy()[*cells.T], completer.interval(cells)
    # A hundred cells are a rough check, so their noise is drawn many times.
    again = drifting(1).to_numpy()[*cells.T] + np.random.default_rng(1).normal(size=(50, len(low)))
    assert 0.85 < np.mean((low <= again) & (again <= high)) < 0.96
    assert rms(completer.predict(cells) - actual) < rms(
        (given.interpolate() - truth).to_numpy()[*cells.T]
    )


def test_lines_give_their_weight_back_after_a_bad_spell():
    truth = TRUTH.copy()
    truth[720:864] += np.random.default_rng(0).normal(0, 0.7, (144, 4)).cumsum(axis=0)
    completer = update_daily(fitted(), truth[720:864], refit=False)
    assert completer.predictor.blends[0].mixture.weights["fallback"][0].mean() > 0.5
    update_daily(completer, truth[864:1056], refit=False)
    assert "fallback" not in completer.predictor.blends[0].components


def test_it_fits_again_each_time_the_record_has_grown_by_a_quarter():
    completer, ages = ft.Completer("interpolate", effort="fast").fit(TRUTH[:96]), []
    for day in range(4, 15):
        completer.update(TRUTH[24 * day :][:24])
        ages += [day + 1 for note in completer.report["data"]["notes"] if "fitted again" in note]
    assert ages == [5, 7, 9, 12, 15] and entries(completer) == 15 * 96


def test_a_fit_that_cannot_be_repeated_loses_no_update():
    frame = TRUTH[:96] + 20
    completer = ft.Completer("interpolate", transform="log", effort="fast").fit(frame[:48])
    frame.iloc[60, 0] = -5
    with pytest.warns(ft.ReadWarning, match="could not fit again.*-5"):
        assert entries(completer.update(frame[48:])) == 96 * 4


def test_no_autoregression_can_run_away():
    rng, lags = np.random.default_rng(0), np.array([0, 1, 2, 24])
    filters = np.ones((4, 4, 100), np.float32)
    filters[-1, 1:] = rng.normal([[-1], [0.2], [-0.1]], 0.2, (3, 100))

    def largest_roots(taps):
        dense = np.zeros((25, 100))
        dense[lags] = taps[-1]
        return np.array([np.abs(np.roots(column)).max() for column in dense.T])

    before, damped = largest_roots(filters), stationary(lags, filters)
    assert before.max() > 1.1 and largest_roots(damped).max() < 1
    assert (damped == filters)[..., before < 0.99].all(axis=(0, 1)).mean() > 0.9


@pytest.mark.parametrize("step", [1, 24])
def test_a_plant_that_shuts_down_is_followed_and_so_is_its_restart(step):
    truth = readings("plant")
    truth.loc[truth.index[725:840], "plant"] = 0
    completer = fitted("plant")
    before = entries(completer)
    for start in [*range(720, 744, step)]:
        completer.update(truth[start : start + step])
    update_daily(completer, truth[744:840])
    assert entries(completer) - before == 600 and completer.report["suspect_count"] == 0
    assert completer.forecast(3).plant.max() < 20
    update_daily(completer, truth[840:888])
    assert rms(completer.forecast(6).plant - truth.plant[888:894]) < 15


def test_a_shutdown_is_followed_after_a_few_readings_although_the_cycle_is_steep():
    days = np.arange(306)[:, None]
    truth = (
        200 + 30 * np.sin(2 * np.pi * days / 7) + np.random.default_rng(0).normal(0, 2, (306, 4))
    )
    truth[301:, 0] = 0
    completer = ft.Completer("interpolate", effort="fast").fit(truth[:300], time=0)
    ahead = completer.update(truth[300:]).forecast(7).mean(axis=0)
    np.testing.assert_allclose(ahead, [0, 200, 200, 200], atol=20)


def test_a_gap_between_days_of_zeros_is_zero():
    new = readings("plant")[720:960].assign(plant=0.0)
    new.iloc[100:103, -1] = np.nan
    assert fitted("plant").complete(new).plant.max() < 1


@pytest.mark.parametrize("column", [None, "wind_dir", "sky"])
def test_unrelated_spikes_are_no_event_whatever_other_columns_there_are(column):
    new = readings(column)[720:888]
    for at, (row, value) in enumerate([(20, 5000), (80, -730), (140, 61)]):
        new.iloc[row, at] = value
        new.iloc[row + 1, at] = new.iloc[row, 3] = np.nan
    assert (fitted(column).complete(new)[TRUTH.columns] - TRUTH[720:888]).abs()[new.isna()].max(
        axis=None
    ) < 3


def test_a_spike_is_left_out_of_a_day_long_after_the_fit():
    day = TRUTH[1056:].copy()
    day.iloc[10, :2] = 5000, np.nan
    assert fitted().complete(day).b.iloc[10] == pytest.approx(TRUTH.b.iloc[1066], abs=2)


def test_an_outlier_is_named_and_kept_aside_and_spoils_no_forecast(tmp_path):
    day, completer = TRUTH[720:744].copy(), fitted()
    day.iloc[-1, 0] = 450
    before = entries(completer)
    with pytest.warns(ft.ReadWarning, match="kept aside as outliers: '2024-03-31 23:00:00 a'"):
        completer.update(day).save(tmp_path / "model")
    completer = ft.Completer.load(tmp_path / "model")
    assert [x["value"] for x in completer.report["suspects"]] == [450]
    assert entries(completer) - before == 96 and completer.forecast(24).a.max() < 35
    with warnings.catch_warnings(action="error"):
        assert completer.update(TRUTH[743:768]).report["suspect_count"] == 0


@pytest.mark.parametrize(("column", "error"), [("a", 15), ("a", -200), ("meter", 9e6)])
def test_a_wrong_last_reading_spoils_no_forecast(column, error):
    day = readings("meter" if column == "meter" else None)[720:744]
    wrong = day.copy()
    wrong.loc[day.index[-1], column] += error
    clean, spoilt = (
        fitted("meter" if column == "meter" else None).update(x).forecast(6) for x in (day, wrong)
    )
    assert rms((spoilt - clean)[column]) < 0.2 * min(abs(error), 100)


def test_outliers_are_taken_back_once_they_prove_to_be_a_level():
    hours, completer = readings("plant")[720:726].assign(plant=0.0), fitted("plant")
    counts = [completer.update(hours[at : at + 1]).report["suspect_count"] for at in range(6)]
    assert counts[:3] == [1, 2, 3] and counts[-1] == 0


def test_robust_false_keeps_every_reading_in_the_model():
    day = TRUTH[720:744].copy()
    day.iloc[10, 0] = 450
    completer = ft.Completer("interpolate", robust=False).fit(TRUTH[:720]).update(day)
    assert len(completer.predictor.known.data) == 744 * 4


def test_a_level_shift_and_a_new_label_are_named():
    completer = fitted()
    with pytest.warns(ft.ReadWarning, match="level shifts: '2024-03-31 00:00:00 b'"):
        completer.update(TRUTH[720:744].assign(b=TRUTH.b + 30))
    (shift,) = completer.report["level_shifts"]
    assert shift["labels"][1] == "b" and shift["size"] == pytest.approx(30, abs=3)
    with pytest.warns(ft.ReadWarning, match="new labels of 'variable': 'z'"):
        completer.update(TRUTH[744:768].rename(columns={"b": "z"}))


def test_a_front_that_passes_all_stations_is_no_level_shift():
    assert not fitted().update(TRUTH[720:744] + np.array([9, 14, 20, 40])).report["level_shifts"]


@pytest.mark.parametrize("options", [{"model": "interpolate"}, {"model": "cp", "epochs": 5}])
def test_an_array_is_appended_with_or_without_gaps_unless_it_repeats_the_record(options):
    table = TRUTH.to_numpy()
    completer = ft.Completer(**options).fit(table[:168])
    assert len(completer.update(table[168:336]).axes[0]) == 336
    assert len(completer.update(table[:360]).axes[0]) == 360


def test_two_threads_lose_nothing():
    completer = fitted()
    before = entries(completer)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(completer.update, (TRUTH[720 + 6 * x :][:6] for x in range(4))))
    assert entries(completer) - before == 96


@functools.cache
def ratings():
    rng = np.random.default_rng(0)
    stars = (
        3.5
        + rng.normal(0, 0.5, (200, 1))
        + rng.normal(0, 0.5, 300)
        + rng.normal(0, 0.7, (200, 300))
    )
    users, films = np.nonzero(rng.random(stars.shape) < 0.6 / np.arange(1, 301) ** 0.5)
    labels = {"user": [f"u{x}" for x in users], "film": [f"f{x}" for x in films]}
    return pd.DataFrame(labels | {"stars": stars[users, films].clip(1, 5)})


@pytest.mark.parametrize("model", ["auto", "cp", "neutucf"])
@pytest.mark.parametrize("films", [300, 60])
def test_new_ratings_move_a_film_by_about_their_share(model, films):
    given = ratings()[ratings().film.str[1:].astype(int) < films]
    options = {"effort": "fast"} if model == "auto" else {"epochs": 30}
    completer = ft.Completer(model, **options).fit(given, modes=["user", "film"], value="stars")
    everyone = pd.DataFrame({"user": given.user.unique(), "film": "f0"})
    before, count = completer.predict(everyone).mean(), (given.film == "f0").sum()
    others = everyone[~everyone.user.isin(given.user[given.film == "f0"])].assign(stars=1.0)
    assert completer.update(others[:1]).predict(everyone).mean() == pytest.approx(before, abs=0.1)
    moved = before - completer.update(others[1:40]).predict(everyone).mean()
    assert moved == pytest.approx((before - 1) * 40 / (count + 40), rel=0.6)


def demand():
    """It follows the temperature, both ways, and is lower on days off, which fall at random."""
    rng, frame = np.random.default_rng(0), weather(days=64, stations=1).set_axis(["heat"], axis=1)
    frame["day_off"] = (rng.random(64) < 0.3).repeat(24).astype(float)
    profile = 10 * np.sin((frame.index.hour.to_numpy() - 6) * np.pi / 12).clip(0)
    level = 40 + 0.15 * (frame.heat - 15) ** 2 + profile * (1.5 - frame.day_off)
    return frame.assign(demand=level + rng.normal(0, 0.5, len(frame)))


def test_columns_that_are_known_ahead_improve_forecasts_and_fills():
    frame = demand()
    completer = ft.Completer("interpolate", effort="fast").fit(frame[:-96])
    days, given = frame[-96:], frame[-96:].drop(columns="demand")
    told = completer.forecast(96, interval=0.9, given=given)
    assert rms(told.demand - days.demand) < min(
        1, 0.3 * rms(completer.forecast(96).demand - days.demand)
    )
    assert 0.8 < days.demand.between(told.demand_low, told.demand_high).mean() < 0.99
    np.testing.assert_allclose(told[given.columns], given)
    np.testing.assert_allclose(completer.complete(days.assign(demand=np.nan)).demand, told.demand)
    later = days.assign(demand=days.demand[:48])
    assert rms((completer.complete(later) - days).demand[48:]) < 1
    assert completer.forecast(6, given=given[:3]).notna().all(axis=None)
    for wrong, message in [
        (frame[-99:-96], "steps that are forecast"),
        (given.assign(x=1), "lacks"),
    ]:
        with pytest.raises(ValueError, match=message):
            completer.forecast(6, given=wrong)


def test_a_stored_model_goes_on_with_the_reading_that_it_had_kept_aside():
    completer = ft.Completer.load(FOLDER / "version2" / "shifts.safetensors")
    completer.update(weather(days=13, stations=5)[288:].assign(a=lambda x: x.a + 40))
    assert 4321.5 in [x["value"] for x in completer.report["suspects"]]
    assert completer.report["level_shifts"][0]["size"] == pytest.approx(40, abs=5)


def test_an_unknown_label_can_get_the_average_row():
    given = ratings()
    completer = ft.Completer(effort="fast").fit(given, modes=["user", "film"], value="stars")
    asked = [("u0", "f0"), ("nobody", "f0"), ("nobody", "nothing")]
    known, user, both = completer.predict(asked, unknown="average")
    assert known == completer.predict(asked[:1])[0]
    assert user == pytest.approx(given.stars[given.film == "f0"].mean(), abs=0.2)
    assert both == pytest.approx(given.stars.mean(), abs=0.2)
    assert np.diff(completer.interval(asked, unknown="average"), axis=0).min() > 1
    with pytest.raises(ValueError, match="'nobody' is not a label"):
        completer.predict(asked)


def test_a_late_stamp_and_a_mistyped_year_change_no_forecast():
    day, completer = TRUTH[720:744], fitted()
    with pytest.raises(ValueError, match="2034"):
        completer.update(day[:1].set_axis(day.index[:1] + pd.DateOffset(years=10)))
    late = day.set_axis((day.index + pd.to_timedelta(np.eye(24)[5], "s")).rename("time"))
    pd.testing.assert_frame_equal(
        completer.update(late).forecast(3), fitted().update(day).forecast(3)
    )


@pytest.mark.parametrize("refit", [True, False])
def test_an_index_that_turns_down_is_no_longer_a_total(refit):
    rng, months = np.random.default_rng(0), pd.date_range("2015", periods=72, freq="MS")
    index = 100 + np.r_[rng.uniform(0.1, 1, 60), -rng.uniform(0.5, 1.2, 12)].cumsum()
    frame = pd.DataFrame({"house": index, "rate": rng.normal(3, 0.2, 72)}, months)
    completer = ft.Completer(effort="fast").fit(frame[:60])
    assert completer.report["kinds"][0] == "cumulative"
    ahead = completer.update(frame[60:], refit=refit).forecast(12, interval=0.9)
    assert ahead.house_low.iloc[-1] < index[-1] - 1 and completer.report["kinds"][0] == "number"


def test_a_column_that_stays_empty_is_not_in_the_reported_error():
    frame = holed(TRUTH[:480], 0.02).set_axis(
        ["air", "soil", "pressure", "level"], axis=1
    ) + np.array([0, 0, 1e4, 300])
    without, with_it = (
        ft.Completer("interpolate").fit(x).report["validation"]["rmse"]
        for x in (frame, frame.assign(snow=np.nan))
    )
    assert with_it < 2 * without
