import numpy as np

import fasttucker as ft
from tests.completion.planted import holed, rms, weather


def test_gaps_in_a_standstill_get_its_value_also_in_new_data():
    truth = weather()
    truth.iloc[500:, 1] = 17.25
    given = holed(truth)
    given.iloc[600:620, 1] = np.nan
    model = ft.Completer("interpolate").fit(given[:480])
    for filled in (model.complete(given[480:]), ft.complete(given, model="interpolate")):
        assert (filled.b[-200:-10] == 17.25).all()
        assert rms((filled - truth).b[:-230].dropna()) < 1


def test_a_set_point_that_recurs_is_no_standstill():
    steps = np.arange(96 * 20)
    truth = np.where(steps % 96 < 60, 21, 21 + 5 * np.sin(steps % 96 / 36 * 2 * np.pi + 2.1))
    given = truth.copy()
    given[96 * 10 + 50 : 96 * 11 + 10] = np.nan
    gap = np.isnan(given)
    assert rms((ft.complete(given, model="interpolate") - truth)[gap]) < 0.5 * rms(truth[gap] - 21)


def test_a_sensor_that_sticks_does_not_drag_its_neighbours_along():
    truth = weather()
    given = holed(truth, 0.3)
    model, later = ft.Completer("bayes", effort="fast").fit(given[:480]), given[480:]
    stuck, silent = (rms((model.complete(later.assign(b=x)) - truth).a[480:]) for x in (30, np.nan))
    assert stuck < 1.5 * silent


def test_a_price_that_always_stands_still_keeps_informing_the_others():
    rng = np.random.default_rng(0)
    price = rng.uniform(5, 15, 30).repeat(40)
    truth = np.column_stack([price, 50 - 2 * price + rng.normal(0, 0.3, 1200)])
    model = ft.Completer("bayes", effort="fast", variable_mode=1).fit(truth[:1000], time=0)
    later = ft.Observations(np.arange(1000, 1200)[:, None] * [1, 0], price[1000:], (1200, 2))
    sales = model.update(later).predict(later.indices + np.array([0, 1]))
    assert rms(sales - truth[1000:, 1]) < 0.4 * truth[:, 1].std()
