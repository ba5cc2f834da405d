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
