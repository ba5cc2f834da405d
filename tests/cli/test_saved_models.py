"""The commands that use a model on other data, and the flags that reach a model by name."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from tests.io.forms import gappy, hourly

QUICK = "--model interpolate"
FRAME = hourly(days=10, columns=3)


@pytest.fixture
def model(run):
    """The file `model` has seen nine days, and new.csv has the tenth."""
    gappy(FRAME[:-24]).to_csv("old.csv")
    gappy(FRAME[-24:]).to_csv("new.csv")
    run(f"fit old.csv -o model {QUICK}")
    return ft.Completer.load("model")


def table(name):
    return pd.read_csv(name, index_col="time", parse_dates=True)


def test_a_saved_model_fills_new_rows_as_in_python(run, model):
    before = Path("model").read_bytes()
    run("impute new.csv --model-file model -o out.csv --no-marks")
    np.testing.assert_allclose(table("out.csv"), model.complete(table("new.csv")), atol=0.051)
    assert Path("model").read_bytes() == before


def test_update_moves_the_start_of_the_forecast(run, model):
    assert "values taken in" in run("update model new.csv").out
    run("forecast model --steps 2 -o next.csv --interval 0.8")
    result, expected = table("next.csv"), model.update(table("new.csv")).forecast(2)
    assert list(result.index) == list(pd.date_range("2023-05-11", periods=2, freq="h"))
    np.testing.assert_allclose(result[list(FRAME)], expected[list(FRAME)], atol=0.051)
    assert (result["s0_low"] < result["s0_high"]).all()


def test_an_interrupted_update_leaves_the_model_whole(run, model, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    before, files = Path("model").read_bytes(), set(Path().iterdir())
    monkeypatch.setattr("os.fsync", interrupt)
    assert run("update model new.csv", fails=True).status == 130
    assert (Path("model").read_bytes(), set(Path().iterdir())) == (before, files)


def test_predict_takes_later_times_and_loads_no_torch(run, model):
    command = [
        "-X",
        "importtime",
        "-m",
        "fasttucker",
        "predict",
        "model",
        "new.csv",
        "-o",
        "out.csv",
    ]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert not imported & {"torch", "rich", "scipy.io", "pyarrow.parquet", "xarray"}
    np.testing.assert_allclose(
        table("out.csv")["s1_predicted"], model.forecast(24)["s1"], atol=0.051
    )


def test_samples_differ_only_in_the_gaps(run):
    gappy(FRAME).to_csv("a.csv")
    assert (
        "out-1.csv.gz to out-2.csv.gz" in run(f"impute a.csv -o out.csv.gz --samples 2 {QUICK}").out
    )
    first, second = (table(f"out-{k}.csv.gz") for k in (1, 2))
    differ = first["s0"] != second["s0"]
    assert differ[first["s0_filled"]].mean() > 0.7
    assert not differ[~first["s0_filled"]].any()


def test_bounds_and_kinds_name_their_variables(run):
    frame = FRAME.assign(grade=np.where(FRAME["s0"] > 12, 7.5, 2.5), qc=np.resize(["A", "P"], 240))
    gappy(frame).to_csv("a.csv")
    run(f"impute a.csv -o out.csv --bounds s0=,9 --kinds grade=category,qc=category {QUICK}")
    result = table("out.csv")
    assert result["s0"][result["s0_filled"]].max() <= 9 < result["s1"][result["s1_filled"]].max()
    assert (set(result["grade"]), set(result["qc"])) == ({2.5, 7.5}, {"A", "P"})


def test_a_station_without_values_follows_its_neighbour_in_the_features(run):
    places = pd.Series([0, 1, 2, 3, 10, 11, 12, 13.0], [f"s{k}" for k in range(8)], name="km")
    frame = hourly(columns=8) + 2 * places
    frame.assign(s6=np.nan).to_csv("a.csv")
    places[::-1].rename_axis("name").to_csv("places.csv")
    run(f"impute a.csv -o out.csv --features places.csv --effort fast --metric mae {QUICK}")
    assert (table("out.csv")["s6"] - frame["s6"]).abs().mean() < 4


def test_two_update_commands_lose_nothing(run, model):
    new = table("new.csv")
    new[:12].to_csv("a.csv")
    new[12:].to_csv("b.csv")
    command = [sys.executable, "-m", "fasttucker", "update", "model"]
    updates = [subprocess.Popen([*command, name]) for name in ("a.csv", "b.csv")]
    assert [update.wait(120) for update in updates] == [0, 0]
    before, after = (x.report["data"]["entries"] for x in (model, ft.Completer.load("model")))
    assert after - before == new.count().sum()


def test_update_says_what_it_did(run, model):
    new = FRAME[-24:].assign(s1=FRAME.s1 + 90, extra=FRAME.s2)
    new.iloc[5, 0] = 777.5
    new.to_csv("new.csv")
    out = run("update model new.csv").out
    assert all(
        text in out for text in ("'extra'", "outliers: '2023-05-10 05:00:00 s0'", "level shifts")
    )


def test_known_columns_and_unknown_labels(run, model):
    FRAME[-24:][["s1"]].to_csv("ahead.csv")
    run("forecast model --steps 24 --given ahead.csv -o next.csv")
    np.testing.assert_allclose(
        table("next.csv"), model.forecast(24, given=table("ahead.csv"))[list(FRAME)], atol=0.051
    )
    Path("asked.csv").write_text("time,variable\n2023-05-02,s0\n2023-05-02,other\n")
    assert "'other' is not a label" in run("predict model asked.csv -o out.csv", fails=True).err
    run("predict model asked.csv -o out.csv --unknown average")
    assert pd.read_csv("out.csv").iloc[1, -1] == pytest.approx(
        FRAME.loc["2023-05-02 00:00"].mean(), abs=1
    )
