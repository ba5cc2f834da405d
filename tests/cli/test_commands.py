import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fasttucker as ft
from fasttucker.data import synthetic
from tests.io.forms import CLEAN, dense

QUICK = "--model interpolate"


def test_impute_fills_the_file_and_says_what_it_did(run):
    frame = synthetic.readings(days=4)
    frame.to_csv("pm.csv", index=False)
    said = run("impute pm.csv --modes station,time --value pm25 -o out.csv --interval 0.8").out
    result = pd.read_csv("out.csv", parse_dates=["time"])
    new, old = (result[result["pm25_filled"] == mark] for mark in (True, False))
    assert len(result) == 5 * 96
    assert old[list(frame)].to_numpy().tolist() == frame.dropna().to_numpy().tolist()
    assert ((new["pm25_low"] <= new["pm25"]) & (new["pm25"] <= new["pm25_high"])).all()
    for words in ("5 station x 96 time", "density", "Model: auto", "interpolation's RMSE"):
        assert words in said
    assert said.endswith(f"Wrote out.csv: {len(new)} values filled\n")


def test_the_json_report_counts_duplicates_and_names_suspects(run):
    frame = synthetic.readings(days=4).dropna()
    frame.loc[frame.index[50], "pm25"] = 9999
    pd.concat([frame, frame[:2]]).to_csv("pm.csv", index=False)
    report = json.loads(run(f"impute pm.csv -o out.csv --json {QUICK}").out)
    assert report["data"]["duplicates"] == 2
    assert report["suspects"][0]["labels"] == [str(label) for label in frame.iloc[50, :2]]
    assert "9,999, expected about" in run(f"fit pm.csv -o model {QUICK}").out
    assert pd.read_csv("out.csv")["pm25"].max() == 9999


def test_a_file_without_gaps_is_written_back_without_a_fit(run):
    Path("full.csv").write_text("year,a\n2020,1\n2021,2\n")
    assert "Model" not in run("impute full.csv -o out.csv --no-marks").out
    assert Path("out.csv").read_text() == Path("full.csv").read_text()


def test_the_input_is_replaced_only_when_asked(run):
    Path("link.csv").symlink_to("in.csv")
    assert "--overwrite" in run("impute in.csv -o link.csv", fails=True).err
    assert Path("in.csv").read_text() == CLEAN
    run(f"impute in.csv -o in.csv --overwrite {QUICK}")
    assert "level_filled" in Path("in.csv").read_text()


@pytest.mark.parametrize("scale", [1, 1e9, 1e-9])
def test_zero_negative_and_extreme_values_keep_their_units(run, scale):
    line = (np.arange(30) - 10.0) * scale
    pd.DataFrame({"step": range(30), "v": line}).drop([4, 20]).to_csv("line.csv", index=False)
    run(f"impute line.csv -o out.csv {QUICK}")
    np.testing.assert_allclose(pd.read_csv("out.csv")["v"], line, atol=0.05 * scale)


def test_tune_reports_its_trials(run):
    synthetic.readings(days=4).to_csv("pm.csv", index=False)
    report = json.loads(run("fit pm.csv -o model --model cp --tune --epochs 8 --json").out)
    assert len({trial["rank"] for trial in report["trials"]}) > 1


def test_bounds_and_max_gap(run):
    Path("a.csv").write_text("step,v\n0,1.5\n1,\n2,2.5\n3,\n4,\n5,9.5\n6,9.5\n")
    run(f"impute a.csv -o out.csv --bounds 5, --max-gap 1 {QUICK}")
    values = pd.read_csv("out.csv")["v"]
    assert values[1] >= 5
    assert values.isna().tolist() == [False] * 3 + [True] * 2 + [False] * 2


def test_fit_then_predict_gives_what_python_does(run):
    Path("in.csv").write_text(CLEAN.replace("north", "007").replace("south", "=1+1"))
    Path("ask.csv").write_text("Date;station;note\n16.01.2024;=1+1;-x\n\n14.01.2024;007;b\n")
    run(f"fit in.csv -o model {QUICK}")
    assert "2 values predicted" in run("predict model ask.csv -o out.csv --interval 0.9").out
    result = pd.read_csv("out.csv", sep=";", decimal=",")
    assert result.iloc[:, 1:3].to_numpy().tolist() == [["'=1+1", "'-x"], ["007", "b"]]
    model, asked = ft.Completer("interpolate").fit("in.csv"), [[1, 3], [0, 1]]
    expected = [model.predict(asked), *model.interval(asked)]
    np.testing.assert_allclose(result[["level", "level_low", "level_high"]].T, expected)


def test_predict_gives_each_value_column_and_overwrites_none(run):
    Path("wide.csv").write_text("year,a,b\n2020,1,100\n2021,2,\n2022,3,300\n2023,4,400\n")
    run(f"fit wide.csv -o model {QUICK}")
    run("predict model wide.csv -o out.parquet")
    result = pd.read_parquet("out.parquet")
    assert list(result) == ["year", "a", "b", "a_predicted", "b_predicted"]
    assert result["a_predicted"].max() < 10 < result["b_predicted"].min()


def test_queries_count_as_the_fitted_file_did(run):
    Path("a.tns").write_text("".join(f"{i} {j} {i * 10 + j}\n" for i in (1, 2) for j in (1, 2, 3)))
    run(f"fit a.tns -o model {QUICK}")
    expected = ft.Completer.load("model").predict([[1, 2]])
    Path("ask.txt").write_text("2 3\n")
    Path("ask.csv").write_text("i,j\n2,3\n")
    np.save("ask.npy", [[1, 2]])
    for name, output in (("ask.txt", "out.tns"), ("ask.npy", "out.npz")):
        run(f"predict model {name} -o {output}")
        assert dense(ft.read(output))[1, 2] == pytest.approx(expected[0])
    run("predict model ask.csv -o out.csv")
    assert pd.read_csv("out.csv")["value"][0] == pytest.approx(expected[0])


@pytest.mark.parametrize("gaps", ["random", "fibres", "blocks"])
def test_evaluate_follows_the_protocol(run, gaps):
    array = synthetic.traffic(zones=3, days=2)
    np.save("trips.npy", array)
    options = f"--observed 0.5 --gaps {gaps} --gap-mode 2 --json"
    report = json.loads(run(f"evaluate trips.npy {QUICK} {options}").out)
    kept, test = ft.read(array).split(0.5, 0.5, seed=42, gaps=gaps, mode=2)
    assert (report["observed"], report["test"]) == (len(kept), len(test))
    expected = ft.Completer("interpolate").fit(kept).score(test)
    assert {key: report["results"][0][key] for key in expected} == pytest.approx(expected)


def test_evaluate_hides_gaps_like_the_file_s_own(run):
    walk = np.random.default_rng(0).normal(size=(600, 3)).cumsum(axis=0)
    walk[np.arange(600) % 100 // 20 == 2] = np.nan
    pd.DataFrame(walk, pd.RangeIndex(600, name="step"), list("abc")).to_csv("walk.csv")
    own, single = (
        json.loads(run(f"evaluate walk.csv {QUICK} --json {gaps}").out)["results"][0]["rmse"]
        for gaps in ("", "--gaps random")
    )
    assert own > 1.5 * single


@pytest.mark.parametrize(("share", "message"), [(1, "between 0 and 1"), (1e-6, "none to fit")])
def test_evaluate_needs_entries_on_both_sides(run, share, message):
    assert message in run(f"evaluate in.csv --gaps random --observed {share}", fails=True).err


def test_notes_name_flags_and_python_gets_a_warning(run):
    Path("a.csv").write_text("step,v\n" + "".join(f"{k},{k % 5 or -9999}\n" for k in range(20)))
    assert "for missing; --no-sentinels keeps them" in run(f"impute a.csv -o out.csv {QUICK}").out
    assert pd.read_csv("out.csv")["v"].min() >= 1
    with pytest.warns(ft.ReadWarning, match="`sentinels=False`") as caught:
        ft.complete(pd.read_csv("a.csv"), model="interpolate")
    assert [warning.filename for warning in caught] == [__file__]
    run("impute a.csv -o out.csv --no-sentinels")
    assert pd.read_csv("out.csv")["v"].min() == -9999


def test_evaluate_compares_models_and_repeats_itself(run):
    np.save("trips.npy", synthetic.traffic(zones=3, days=2))
    command = "evaluate trips.npy --model kabin --model neutucf --rank 3 --epochs 2 --set lr=0.1"
    tables = [[line.split()[:5] for line in run(command).out.splitlines()[-3:]] for _ in range(2)]
    assert [row[0] for row in tables[0]] == ["Test", "kabin", "neutucf"]
    assert tables[0] == tables[1]


def test_the_demo_shows_that_the_default_beats_interpolation(run, monkeypatch):
    monkeypatch.setattr(synthetic, "traffic", lambda full=synthetic.traffic: full(8, 14))
    errors = {row["model"]: row["rmse"] for row in json.loads(run("demo --json").out)["results"]}
    assert errors["auto"] < 0.8 * errors["interpolate"]


FILES = {
    "inf.csv": CLEAN.replace("6.5", "inf"),
    "blank.csv": "year,a\n2020,\n2021,\n",
    "minus.csv": "0 0 1\n-1 0 2\n",
    "float.csv": "0 0 1\n0.5 0 2\n",
    "short.csv": "0 0 0 1\n1 0 2\n",
    "huge.tns": "1 1 1 1\n100000 100000 100000 2\n",
    "cube.tns": "1 1 1 1\n2 2 2 2\n1 2 1 3\n",
    "unseen.csv": 'station,date\n"we\nst\x1b[2J",2024-01-14\n',
    "either.csv": "day,v\n01/02/2024,1\n01/03/2024,\n",
    "sheet.ods": "",
}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("impute absent.csv", "absent.csv: no such file"),
        ("impute inf.csv", "row 7, column 'level': 'inf' is infinite"),
        ("impute blank.csv", "no observed value"),
        ("impute minus.csv", "'-1' is not an index of mode 0"),
        ("impute float.csv", "'0.5' is not an index"),
        ("impute short.csv", "row 2 has fewer than 4 fields"),
        ("impute huge.tns", "over the limit of 100,000,000"),
        ("impute sheet.ods", "save the data as CSV"),
        ("impute cube.tns --interval 0.9", "use one of .npz"),
        ("impute cube.tns --model kabin --rank 3 --set lr=1e30", "epoch"),
        ("impute cube.tns --model kabin --rank 3,3", "rank"),
        ("impute in.csv --modes station,day", "no column 'day'"),
        ("impute in.csv --model magic", "model must be one of"),
        ("impute in.csv --rank three", "--rank must be"),
        ("impute in.csv --bounds 3", "--bounds must be"),
        ("impute in.csv --bounds 0, --bounds level=0,", "once for all the variables"),
        ("impute in.csv --kinds level=colour", "colour"),
        ("impute in.csv --features blank.csv", "which of 'station', 'date' the --features"),
        ("impute in.csv --samples 0", "--samples must be from 1"),
        ("impute in.csv --samples 2 --interval 0.9", "not both"),
        ("impute in.csv --model-file in.csv --rank 3", "--rank is for fitting"),
        ("impute either.csv", "give --day-first or --month-first"),
        ("impute in.csv --max-gap soon", "--max-gap must be"),
        ("update model inf.csv", "is infinite"),
        ("forecast model --steps 0", "steps must be"),
        ("impute in.csv --interval 90", "between 0 and 1"),
        ("impute in.csv --transform log", "log"),
        ("impute in.csv --set colour=red", "no option 'colour'"),
        ("impute in.csv --plot fit.doc", "use one of .png"),
        ("impute in.csv --plot nowhere/fit.png", "nowhere does not exist"),
        ("impute in.csv --colour", "No such option"),
        ("predict in.csv in.csv", "not a fasttucker model"),
        ("predict model unseen.csv", r"row 2, column 'station': 'we\nst\x1b[2J' is not a label"),
        ("predict model minus.csv", "start with a header: station, date"),
    ],
)
def test_a_fault_is_one_line_and_touches_no_output(run, command, message):
    for name, text in (FILES | {"out.csv": "old"}).items():
        Path(name).write_text(text)
    if command.split()[1] == "model":
        run(f"fit in.csv -o model {QUICK}")
    before = set(Path().iterdir())
    status, out, err = run(command + " -o out.csv", fails=True)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert (Path("out.csv").read_text(), set(Path().iterdir())) == ("old", before)


def test_ctrl_c_stops_quietly_and_writes_nothing(run, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("fasttucker.completion.labelled_model.fit_predictor", interrupt)
    assert run("impute in.csv -o out.csv", fails=True).status == 130
    assert not Path("out.csv").exists()


def test_a_terminal_gets_progress(run, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal)
    run("fit in.csv -o model --model bayes --rank 3 --set sweeps=4")
    assert "reading" in terminal.getvalue()
    assert "%" in terminal.getvalue()


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fasttucker", "impute", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "max-gap" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pandas", "torch", "numba"}
