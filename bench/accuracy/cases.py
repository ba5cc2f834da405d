"""The real tensors, the protocol that splits them, and a cache of finished measurements."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.data.groups import Gaps
from fasttucker.data.observations import Observations

# The test entries are already shuffled, so their head is a fixed random sample.
MAX_TEST_ENTRIES = 100_000


@dataclass(frozen=True)
class Layout:
    """What the baselines and the scoring are told about a tensor. `auto` is told nothing."""

    time: tuple[int, ...]  # slowest mode first
    fibre: int
    variable: int | None = None


TENSORS = {
    "guangzhou_small": Layout(time=(2, 0), fibre=0),
    "bbc_cooc": Layout(time=(), fibre=2),
    "movielens_small": Layout(time=(2,), fibre=1),
    "nyc_flights_airtime": Layout(time=(3, 4), fibre=4),
    "nyc_taxi": Layout(time=(2,), fibre=2),
    "pacific_oisst": Layout(time=(2,), fibre=2),
    "beijing_air": Layout(time=(1, 2), fibre=2, variable=3),
}


def data_folder() -> Path:
    if "FASTTUCKER_DATA" not in os.environ:
        raise SystemExit("Set FASTTUCKER_DATA to the folder that holds the data sets.")
    return Path(os.environ["FASTTUCKER_DATA"])


@cache
def load(name: str) -> Observations:
    with np.load(data_folder() / f"{name}.npz") as file:
        data = Observations(file["indices"], file["values"], file["shape"])
    if name == "bbc_cooc":  # symmetric: a mirrored entry would give a test entry away
        data = data.take(data.indices[:, 0] < data.indices[:, 1])
    return data


def split(name: str, observed: float, gaps: Gaps = "random") -> tuple[Observations, Observations]:
    train, test = load(name).split(
        observed, 1 - observed, seed=42, gaps=gaps, mode=TENSORS[name].fibre
    )
    return train, test.take(slice(MAX_TEST_ENTRIES))


def remembered(folder: Path, key: str, measure: Callable[[], Any]) -> Any:
    """Run `measure` unless `folder` has its result, so that a long comparison can be resumed."""
    path = folder / f"{key}.json"
    if not path.exists():
        result = json.dumps(measure())
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(result)
    return json.loads(path.read_text())


def rmse_by_variable(name: str, test: Observations, predicted: np.ndarray) -> list[float]:
    """One RMSE, or one for each row of the mode that holds different variables."""
    mode = TENSORS[name].variable
    rows = np.zeros(len(test), int) if mode is None else test.indices[:, mode]
    return np.sqrt(np.bincount(rows, (predicted - test.values) ** 2) / np.bincount(rows)).tolist()
