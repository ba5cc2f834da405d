import re

import numpy as np
import pytest

import fasttucker as ft
from fasttucker.cli import main
from fasttucker.data import synthetic


@pytest.fixture(scope="module")
def frame():
    return synthetic.readings(days=4).replace("west", "$west^$")


def test_a_series_shows_its_observations_and_the_models_fills(frame):
    completer = ft.Completer("interpolate").fit(frame)
    figure = ft.plots.series(completer, frame, {"station": "$west^$"})
    figure.draw_without_rendering()
    lines = {line.get_label(): line.get_ydata() for line in figure.axes[0].lines}
    expected = completer.complete(frame, value="pm25").query("station == '$west^$'")
    np.testing.assert_array_equal(lines["filled"], expected["pm25"])
    np.testing.assert_array_equal(np.isnan(lines["observed"]), expected["pm25_filled"])
    with pytest.raises(ValueError, match="one label for each of"):
        ft.plots.series(completer, frame, {"site": "north"})


def test_the_learning_curve_and_held_out_entries_are_the_fits_own():
    completer = ft.Completer("kabin", rank=3, epochs=4).fit(synthetic.traffic(zones=3, days=1))
    training, validation = ft.plots.learning_curve(completer).axes[0].lines
    assert list(training.get_ydata()) == completer.history.train_loss
    assert list(validation.get_ydata()) == completer.history.valid_loss
    points = ft.plots.held_out(completer).axes[0].collections[0].get_offsets()
    np.testing.assert_array_equal(points.T, completer.held_out)


def test_the_command_line_draws_all_three(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("in.csv", index=False)
    with pytest.raises(SystemExit, match="0"):
        main(["fit", "in.csv", "-o", "model", "--model", "interpolate", "--plot", "fit.svg"])
    drawn = set(re.findall(r"<!-- (.*?) -->", (tmp_path / "fit.svg").read_text()))
    assert {"90% interval", "Learning curve", "Held-out entries", "pm25"} <= drawn
    assert ft.Completer.load(tmp_path / "model").report["data"]["value"] == "pm25"
