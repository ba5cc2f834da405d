"""Reading a large CSV, and what `Completer.predict` adds to its model's time."""

import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch

import fasttucker as ft
from bench.contest import CORES, OURS, Case, Entry, contest
from fasttucker.training.prediction import predict

ROWS, QUERIES = 10_000_000, 1_000_000
SHAPE = (30, 30, 1464)
FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def readings_file(stations, parameters):
    """A long table in which a fifth of the rows are absent."""
    rng = np.random.default_rng(0)
    shape = (stations, parameters, round(ROWS / 0.8 / stations / parameters))
    station, parameter, step = np.unravel_index(np.flatnonzero(rng.random(shape) < 0.8), shape)
    times = np.datetime64("2020-01-01", "s") + 60 * np.arange(shape[2])
    columns = {
        "station": pa.array([f"station {k}" for k in range(stations)]).take(station),
        "time": pa.array(times).cast(pa.string()).take(step),
        "parameter": pa.array(["no2", "pm25", "o3", "co", "so2"]).take(parameter),
        "value": rng.gamma(2, 10, len(step)).round(1),
    }
    path = Path(FOLDER.name, f"{stations}.csv")
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return path, len(step)


def reading(stations, parameters, contender):
    path, rows = readings_file(stations, parameters)

    def ours():
        assert len(ft.read(path, modes="station,time,parameter", value="value")) == rows

    def allowance():
        pyarrow.csv.read_csv(path)
        pyarrow.csv.read_csv(path)
        time.sleep(2)

    return Entry(ours if contender == OURS else allowance, rows)


def predicting(contender):
    rng = np.random.default_rng(0)
    indices = rng.integers(0, SHAPE, (QUERIES, 3))
    known = ft.Observations(indices[:100_000], rng.gamma(2, 5, 100_000), SHAPE)
    completer = ft.Completer("kabin", epochs=2).fit(known)
    if contender == OURS:
        return Entry(lambda: completer.predict(indices), QUERIES)
    tensor = torch.from_numpy(indices)
    return Entry(lambda: predict(completer.model, tensor), QUERIES)


def case(name, build, peer, target):
    return Case(name, build, (peer,), target, thread_counts=[CORES])


ALLOWANCE = "pyarrow twice, plus 2 s"
test_files = contest(
    [
        case("read CSV, 10M rows, 25k times", functools.partial(reading, 100, 5), ALLOWANCE, 1),
        case("read CSV, 10M rows, 1.25M times", functools.partial(reading, 5, 2), ALLOWANCE, 1),
        case("Completer.predict, KaBiN, 1M entries", predicting, "the bare model", 0.67),
    ]
)
