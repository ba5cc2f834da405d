"""A model's whole life: fit a month, update once a day, and compare with a refit on the way."""

import functools
import time
from pathlib import Path

import numpy as np
import pandas as pd

import fasttucker as ft
from bench.accuracy import cases, masks
from bench.accuracy.gaps import hourly
from bench.accuracy.runs import print_header, print_row

SETS = (
    "ETTh2",
    "beijing_pm25",
    "traffic",
    "electricity",
    "meteo",
    "bafu",
    "climate",
    "temperature",
)
FITTED = 30  # Days.
SCORED = 20
SEEDS = 3


def _errors(result: pd.DataFrame, truth: pd.DataFrame, cells: np.ndarray) -> np.ndarray:
    """Each cell's absolute error, and whether its interval covers it."""
    low, high = (result[[f"{x}_{end}" for x in truth]].to_numpy() for end in ("low", "high"))
    actual = truth.to_numpy()
    found = [np.abs(result[truth.columns].to_numpy() - actual), (low <= actual) & (actual <= high)]
    return np.array(found)[:, cells & ~np.isnan(actual)]


def _day(model: ft.Completer, truth: pd.DataFrame, given: pd.DataFrame) -> list[np.ndarray]:
    """The errors of the day's forecast and of its fills, which then go into the model."""
    forecast = _errors(model.forecast(24, interval=0.9), truth, np.ones(truth.shape, bool))
    return [_errors(model.complete(given, interval=0.9), truth, given.isna().to_numpy()), forecast]


def live(table: np.ndarray, ages: tuple[int, ...], seed: int = 0) -> dict[str, list[float]]:
    """By the number of updates, over the next days: the MAE of fills over a refit's and over linear
    interpolation's, their coverage, the same for forecasts and the last day, and the mean cost."""
    truth = hourly(table)
    given = truth.mask(np.random.default_rng(seed).random(truth.shape) < 0.1)
    model = ft.Completer(progress=False, seed=seed).fit(given[: 24 * FITTED])
    ages = tuple(x for x in ages if 24 * (FITTED + x + SCORED) <= len(truth))
    found, results, seconds = [], {}, 0.0
    for age in range(ages[-1] + SCORED):
        now = 24 * (FITTED + age)
        day = slice(now, now + 24)
        if age in ages:
            refit, start, found = ft.Completer(progress=False, seed=seed).fit(given[:now]), now, []
        if is_scored := any(0 <= age - x < SCORED for x in ages):
            lines = given[: now + 24].interpolate()
            rivals = [
                (lines[day] - truth[day])[given[day].isna()],
                lines.shift(24)[day] - truth[day],
            ]
            rivals = [np.abs(x.to_numpy()[x.notna()])[None] for x in rivals]
            found.append(
                [
                    *_day(model, truth[day], given[day]),
                    *_day(refit, truth[day], given[day]),
                    *rivals,
                ]
            )
            refit.update(given[day], refit=False)
        before = time.process_time()
        model.update(given[day])
        seconds += time.process_time() - before
        if is_scored and now + 24 == start + 24 * SCORED:
            fills, forecasts, *others = (
                np.hstack(x).mean(axis=1) for x in zip(*found, strict=True)
            )
            results[str(age + 1 - SCORED)] = [
                *(fills[0] / x[0] for x in others[::2]), fills[1],
                *(forecasts[0] / x[0] for x in others[1::2]), forecasts[1], seconds / (age + 1),
            ]  # fmt: skip
    return results


def life(folder: Path) -> None:
    """Means over the seeds, and for the fills also the worst ratio and the range of coverage."""
    print_header(
        "MAE", "Updates", "Fills, to refit", "To linear", "Covered", "Forecasts, to refit",
        "To the last day", "Covered", "Mean update, CPU s", "Worst to refit", "Fills covered",
    )  # fmt: skip
    for name in SETS:
        table = masks.matrix(name, 24 * (FITTED + 300 + SCORED))[:, :12]
        runs = [
            cases.remembered(
                folder, f"life-{name}-{seed}", functools.partial(live, table, (30, 100, 300), seed)
            )
            for seed in range(SEEDS)
        ]
        for age in runs[0]:
            rows = np.array([run[age] for run in runs])
            means = (
                f"{x:.0%}" if at in (2, 5) else f"{x:.2f}" for at, x in enumerate(rows.mean(axis=0))
            )
            covered = f"{rows[:, 2].min():.0%} to {rows[:, 2].max():.0%}"
            print_row(name, age, *means, f"{rows[:, 0].max():.2f}", covered)
