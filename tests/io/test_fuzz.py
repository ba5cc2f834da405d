"""Damaged files get a clear error or a sound result, never a crash."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.io

import fasttucker as ft
from tests.io.forms import CLEAN, damaged, guessed, saved

CASES = 60


def binary(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


ARRAY = np.array([[1, np.nan, 3], [4, 5, np.nan]])
SAMPLES = {
    "long.csv": CLEAN.encode(),
    "wide.csv": b"Levels\nwhen;a;b\n13.01.2024 1:00 +01;1,5;2\n13.01.2024 2:00 +01;;3\n"
    b"13.01.2024 4:00 +01;2;NA\n",
    "parts.tsv": b"id\tyear\tmonth\tv\n07\t2023\t11\t1\n07\t2023\t12\t\n8\t2024\t2\t3\n",
    "entries.tns": b"# c\n1 1 1 1.5\n2 1 2 -3\n2 2 2 1e3\n",
    "entries.csv": b"0,0,1.5\n1,2,2\n1,1,\n",
    "table.parquet": binary(pd.read_csv(io.StringIO(CLEAN), parse_dates=["date"]).to_parquet),
    "array.npy": binary(lambda file: np.save(file, ARRAY)),
    "array.mat": binary(lambda file: scipy.io.savemat(file, {"tensor": ARRAY})),
    "entries.npz": binary(lambda file: np.savez(file, indices=[[0, 1]], values=[2], shape=[2, 2])),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files(tmp_path, name):
    output, outcomes = tmp_path / f"out-{name}", set()
    for seed in range(4 if name.endswith(".mat") else CASES):
        path = saved(tmp_path, damaged(SAMPLES[name], seed), name)
        try:
            source, fill = guessed(path, marks=False)
        except (ValueError, TypeError, IndexError) as error:
            # Ours are of exactly these types; a library's leak through as subclasses or causes.
            assert type(error.__cause__ or error) in (ValueError, TypeError, IndexError), seed
            outcomes.add("refused")
            continue
        assert np.isfinite(source.data.values).all(), seed
        source.write(output, fill)
        # What was read survives, and every gap has a value.
        again = ft.read(output)
        assert len(again) == len(source.data) + len(fill.indices), seed
        assert np.isin(source.data.values, again.values).all(), seed
        outcomes.add("read")
    assert outcomes == {"read", "refused"} or name.endswith((".mat", ".npz"))


def test_a_matlab_file_that_crashes_its_reader_is_refused(tmp_path):
    content = bytearray(SAMPLES["array.mat"])
    content[content.index(b"tensor") + 8] = 0  # The type of the array's numbers.
    with pytest.raises(ValueError, match=r"cannot be read as a \.mat file"):
        ft.read(saved(tmp_path, bytes(content), "array.mat"))


def test_any_text_survives_the_round_trip(tmp_path):
    rng = np.random.default_rng(0)
    pieces = np.array(list("ab ,;\"'\r\n\t|#é字=1"))
    for _ in range(10):
        notes = ["x" + "".join(rng.choice(pieces, 6)) for _ in range(8)]
        frame = pd.read_csv(io.StringIO(CLEAN)).assign(city=notes)
        source, fill = guessed(frame, modes=["station", "date"], add_rows="none")
        source.write(tmp_path / "out.csv", fill)
        assert pd.read_csv(tmp_path / "out.csv")["city"].tolist() == notes
        assert len(ft.read(tmp_path / "out.csv", modes=["station", "date"])) == 8
