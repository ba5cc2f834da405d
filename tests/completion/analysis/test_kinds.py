"""Values keep their meaning."""

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from tests.completion.planted import holed, rms, weather

RNG = np.random.default_rng
QUICK = {"model": "interpolate", "effort": "fast"}


def with_column(values, name="x"):
    frame = weather(stations=2).assign(**{name: values})
    return frame, holed(frame)


@pytest.mark.parametrize("start", [0, -180])
def test_angles_are_found_and_average_the_short_way_round(start):
    frame, given = with_column((RNG(0).normal(0, 14, 720).cumsum() % 360) + start)
    model = ft.Completer(**QUICK).fit(given)
    assert model.report["kinds"] == ["number", "number", "angle"]
    filled, gaps = model.complete(given, interval=0.9), given.x.isna()
    assert filled.x.between(start, start + 360).all()
    assert rms(((filled.x - frame.x + 180) % 360 - 180)[gaps]) < 14
    assert ((frame.x - filled.x_low) % 360 <= filled.x_high - filled.x_low)[gaps].mean() > 0.8
    assert (filled.x_high - filled.x_low).max() < 120


@pytest.mark.parametrize("levels", [[0, 340], [8, 345], [8, 180, 345]])
@pytest.mark.parametrize("stays", [4, 12])
def test_a_machine_that_switches_on_and_off_is_no_angle(levels, stays):
    level = RNG(0).choice(levels, 720 // stays).repeat(stays)
    power = (level + RNG(1).normal(0, 3, 720) * (level > 0)).clip(0, 359)
    given = with_column(power)[1]
    assert ft.Completer(**QUICK).fit(given).report["kinds"][2] == "number"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, "angle") for name in ("WindDir_avg", "wd", "heading", "Bearing (deg)")),
        *((name, "number") for name in ("bearing_temp_K", "bearing 2", "direction_count")),
    ],
)
def test_a_name_makes_an_angle_only_if_it_is_a_compass_direction_s(name, kind):
    given = with_column(RNG(0).normal(330, 5, 720), name)[1]
    assert ft.Completer(**QUICK).fit(given).report["kinds"][2] == kind


def test_rare_counts_keep_their_total():
    rates = RNG(0).uniform(0.1, 0.35, 8)
    frame = pd.DataFrame(RNG(1).poisson(rates, (500, 8)), pd.date_range("2022", periods=500))
    ahead = ft.Completer(effort="fast").fit(frame).forecast(28)
    assert ahead.to_numpy().sum() == pytest.approx(28 * rates.sum(), rel=0.2)
    given = holed(frame.astype(float), 0.2)
    fills = ft.complete(given, effort="fast")[given.isna()]
    assert fills.sum().sum() == pytest.approx(given.isna().sum() @ rates, rel=0.15)


def test_running_totals_do_not_fall_except_where_they_were_reset():
    counts = RNG(0).poisson(np.where(np.arange(720) // 40 % 2, 30, 0.2))
    totals = pd.Series(counts).groupby(np.arange(720) >= 400).cumsum().to_numpy(float)
    frame = with_column(totals)[0]
    given = frame.mask((np.arange(720) % 7 > 2)[:, None] & (frame.columns == "x"))
    model = ft.Completer(**QUICK).fit(given)
    for filled in (model.complete(given), *model.sample(given, 2)):
        assert set(np.flatnonzero(filled.x.diff() < 0)) <= set(range(395, 403))
    assert model.forecast(30).x.is_monotonic_increasing
    assert model.predict([[33, 2]]) == model.complete(given).x.iloc[33]


@pytest.mark.parametrize(
    ("change", "ends"),
    [
        (lambda x: np.minimum(4 * x + 40, 100), (0, 100)),
        (lambda x: 100 / (1 + np.exp(-(x - 10) / 2)), (0, 100)),
        (lambda x: np.clip(np.round(x / 4), 1, 5), (1, 5)),
    ],
    ids=["ceiling", "percentage", "ratings"],
)
def test_fills_and_intervals_stay_on_the_scale(change, ends):
    given = holed(change(weather()), 0.3)
    found = ft.complete(given, interval=0.999, **QUICK)
    assert found.min(axis=None) >= ends[0] and found.max(axis=None) == ends[1]


def test_rain_is_mostly_filled_with_zero_and_a_storm_is_no_suspect():
    wet = (weather(days=90).diff(24).fillna(0) - 4).clip(lower=0)
    rain = wet * RNG(0).gamma(0.7, 2, wet.shape)
    rain.iloc[1000], rain.iloc[1500, 1] = [80, 95, 60, 0], 70
    given = holed(rain)
    model = ft.Completer(**QUICK).fit(given)
    assert model.report["suspect_count"] == 0
    assert np.mean(model.complete(given).to_numpy()[given.isna()] == 0) > 0.7
    plain = ft.complete(given, kinds="number", **QUICK)
    assert np.mean(plain.to_numpy()[given.isna()] == 0) < 0.7


@pytest.mark.parametrize("names", [["cold", "warm"], ["cold", "hot", "mild"]])
def test_categories_are_filled_with_categories(names, tmp_path):
    frame, given = with_column(pd.qcut(weather(stations=2).a, len(names), names))
    ft.Completer(**QUICK).fit(given).save(tmp_path / "model")
    filled = ft.Completer.load(tmp_path / "model").complete(given)
    assert (filled.x == frame.x)[given.x.isna()].mean() > 0.75


def test_bounds_and_kinds_are_given_by_name():
    frame, given = with_column(1000 + 5 * (weather(stations=1).a // 5))
    filled = ft.complete(given, bounds={"a": (None, 12)}, kinds={"x": "category"}, **QUICK)
    assert filled.a[given.a.isna()].max() == 12 < filled.b[given.b.isna()].max()
    assert filled.x.isin(frame.x).all()
    assert (
        np.nanmax(ft.complete(given.to_numpy(), bounds={1: (0, 9)}, **QUICK)[given.b.isna(), 1])
        == 9
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kinds": {"y": "angle"}}, "no variable 'y'"),
        ({"kinds": {"a": "colour"}}, "kind must be one of"),
        ({"bounds": {"a": 3}}, "bounds must be"),
        ({"metric": "r2"}, "metric must be one of"),
        ({"effort": "heroic"}, "effort must be one of"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        ft.complete(holed(weather()), **options)


def test_the_metric_chooses_between_the_mean_and_the_median():
    given = holed(pd.DataFrame(RNG(0).lognormal(0, 1, (1500, 4))))
    mean, median = (
        ft.complete(given, metric=x).to_numpy()[given.isna()].mean() for x in ("rmse", "mae")
    )
    assert mean == pytest.approx(np.exp(0.5), rel=0.1) and median == pytest.approx(1, rel=0.15)


def test_rain_fills_keep_their_total_though_dry_spells_get_zeros():
    totals = np.zeros(2)
    for seed in range(4):
        rng = RNG(seed)
        clouds = pd.DataFrame(rng.normal(size=(1500, 1)) + 0.6 * rng.normal(size=(1500, 6)))
        rain = (20 * (clouds.ewm(alpha=0.4).mean() - 0.3).clip(0) ** 1.7).round(1)
        gaps = rng.random(rain.shape) < 0.2
        fills = ft.complete(rain.mask(gaps)).to_numpy()[gaps]
        assert np.mean(fills == 0) > 0.25
        totals += fills.sum(), rain.to_numpy()[gaps].sum()
    assert totals[0] == pytest.approx(totals[1], rel=0.07)


def test_values_that_merely_lie_between_0_and_360_are_no_angles():
    prices = pd.DataFrame(RNG(0).uniform(0, 360, (300, 30)), pd.date_range("2024", periods=300))
    assert "angle" not in ft.Completer(**QUICK).fit(prices).report["kinds"]
