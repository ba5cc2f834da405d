"""The protocols of TSI-Bench, Beijing PM2.5 and transdim, with other tools on the same masks."""

import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fasttucker as ft
from bench.accuracy import cases, imputers, masks
from bench.accuracy.gaps import hourly
from bench.accuracy.runs import print_header, print_row
from fasttucker import metrics

_SAITS_TIME = 10


class Problem(NamedTuple):
    """`truth` is time × series. `as_given` puts such a matrix in the form that users have, and
    `as_matrix` takes it back."""

    truth: np.ndarray
    hidden: np.ndarray
    scored: np.ndarray | bool = True
    as_given: Callable[[np.ndarray], Any] = hourly
    as_matrix: Callable[[Any], np.ndarray] = np.asarray


def _stations(rng: np.random.Generator) -> Problem:
    truth = masks.matrix("beijing_pm25")
    return Problem(truth, masks.station_outages(truth, rng))


def _ett(share: float | None, rng: np.random.Generator) -> Problem:
    """Cells with this probability, or else 36 of the 48 hours in two thirds of the windows."""
    frame = masks.ett("ETTh1")
    first = frame[:"2017-08-31"]
    truth = ((frame - first.mean()) / first.std()).to_numpy()
    windows = -(-len(truth) // 48), 1, truth.shape[1]
    since = np.arange(48)[:, None] - rng.integers(13, size=windows)
    runs = ((since >= 0) & (since < 36) & (rng.random(windows) < 2 / 3)).reshape(-1, windows[2])
    hidden = runs[: len(truth)] if share is None else rng.random(truth.shape) < share
    return Problem(truth, hidden, (frame.index >= "2018-02")[:, None])


def _speeds(blackouts: bool, rng: np.random.Generator) -> Problem:
    """40% of the (road, day) fibres, or 30% of the hours at every road, as road × day × slot."""
    cube = masks.dense("guangzhou_small").transpose(2, 0, 1)
    cube = cube[..., ~np.isnan(cube).all(axis=(0, 1))]
    days, slots, roads = cube.shape
    hours = (rng.random((days, slots // 6, 1)) < 0.3).repeat(6, axis=1)
    hidden = np.broadcast_to(hours if blackouts else rng.random((days, 1, roads)) < 0.4, cube.shape)
    return Problem(
        cube.reshape(-1, roads),
        hidden.reshape(-1, roads),
        as_given=lambda x: x.T.reshape(roads, days, slots),
        as_matrix=lambda x: x.reshape(roads, -1).T,
    )


def _taxi(rng: np.random.Generator) -> Problem:
    train, test = cases.split("nyc_taxi", 0.1)
    hidden, scored = np.ones(train.shape, bool), np.zeros(train.shape, bool)
    hidden[*train.indices.T], scored[*test.indices.T] = False, True

    def as_matrix(cube: np.ndarray) -> np.ndarray:
        return cube.reshape(-1, train.shape[2]).T

    cubes = masks.dense("nyc_taxi"), hidden, scored
    return Problem(*map(as_matrix, cubes), lambda x: x.T.reshape(train.shape), as_matrix)


PROBLEMS: dict[str, tuple[str, Callable[[np.random.Generator], Problem]]] = {
    "Beijing PM2.5, 12 stations": ("mae", _stations),
    "ETTh1, 10% of cells": ("mae", functools.partial(_ett, 0.1)),
    "ETTh1, 50% of cells": ("mae", functools.partial(_ett, 0.5)),
    "ETTh1, 90% of cells": ("mae", functools.partial(_ett, 0.9)),
    "ETTh1, runs": ("mae", functools.partial(_ett, None)),
    "Guangzhou, 40% of road-days": ("rmse", functools.partial(_speeds, False)),
    "Guangzhou, 30% in blackouts": ("rmse", functools.partial(_speeds, True)),
    "NYC taxi, 10% observed": ("rmse", _taxi),
}


def measure(name: str, fill: Callable[[np.ndarray, Problem], np.ndarray]) -> tuple[float, float]:
    """The error, and the processor time."""
    metric, build = PROBLEMS[name]
    problem = build(np.random.default_rng(0))
    given, start = np.where(problem.hidden, np.nan, problem.truth), time.process_time()
    filled, seconds = fill(given, problem), time.process_time() - start
    cells = problem.hidden & problem.scored & ~np.isnan(problem.truth)
    return getattr(metrics, metric)(problem.truth[cells], filled[cells]), seconds


def published(folder: Path) -> None:
    print_header(
        "Data and gaps", "Error", "`auto`", "CPU s", "SAITS", "`IterativeImputer`", "Linear"
    )
    for name, (metric, _) in PROBLEMS.items():

        def run(label: str, fill: Any, name: str = name) -> tuple[float, float]:
            return cases.remembered(
                folder, f"published-{name}-{label}", lambda: measure(name, fill)
            )

        def ours(given: np.ndarray, problem: Problem, metric: str = metric) -> np.ndarray:
            return problem.as_matrix(
                ft.complete(problem.as_given(given), metric=metric, progress=False)
            )

        error, seconds = run("auto", ours)
        rivals = {
            "saits": lambda given, _, seconds=seconds: imputers.saits(given, _SAITS_TIME * seconds),
            "iterative": lambda given, _: imputers.iterative(given),
            "linear": lambda given, _: masks.interpolated(given),
        }
        others = (f"{run(label, fill)[0]:#.3g}" for label, fill in rivals.items())
        print_row(name, metric.upper(), f"{error:#.3g}", f"{seconds:.0f}", *others)
