"""A fitted model on new data: its fills, forecasts and samples, and `Imputer` on plain tables."""

import functools
import warnings
from pathlib import Path

import numpy as np
from sklearn import datasets
from sklearn.impute import KNNImputer

import fasttucker as ft
from bench.accuracy import cases, imputers, masks
from bench.accuracy.gaps import hourly
from bench.accuracy.runs import print_header, print_row
from fasttucker import metrics

_MONTH, _WEEK = 720, 168


def _station_data(name: str) -> tuple[np.ndarray, np.ndarray]:
    truth, rng = masks.matrix(name), np.random.default_rng(0)
    return truth, np.where(
        (rng.random(truth.shape) < 0.1) | masks.runs(truth.shape, rng), np.nan, truth
    )


def _last_month(name: str, model: str) -> list[float]:
    """The month's RMSE after a refit, as new data, and after 30 daily updates."""
    truth, given = _station_data(name)
    frame, month = hourly(given), slice(-_MONTH, None)
    cells = np.isnan(given[month]) & ~np.isnan(truth[month])
    completer = ft.Completer(model, progress=False).fit(frame[:-_MONTH])
    fills = [
        ft.complete(frame, model=model, progress=False)[month],
        completer.complete(frame[month]),
    ]
    for start in range(len(frame) - _MONTH, len(frame), 24):
        completer.update(frame[start : start + 24])
    fills.append(completer.complete(frame[month]))
    return [metrics.rmse(truth[month][cells], fill.to_numpy()[cells]) for fill in fills]


def _daily_totals(name: str) -> list[float]:
    """Coverage of the totals of days with gaps, and the spread of a sample and of the mean fill."""
    truth, given = _station_data(name)
    truth, given = (x[: len(x) // 24 * 24] for x in (truth, given))
    completer, cells = ft.Completer(progress=False).fit(given), np.isnan(given) & ~np.isnan(truth)
    samples, by_day = completer.sample(given, 100), (-1, 24, truth.shape[1])
    totals = np.array(
        [np.where(cells, x, 0).reshape(by_day).sum(axis=1) for x in (truth, *samples)]
    )
    low, high = np.quantile(totals[1:], [0.05, 0.95], axis=0)
    covered = ((low <= totals[0]) & (totals[0] <= high))[cells.reshape(by_day).any(axis=1)]
    centre = np.nanmean(truth, axis=0)
    spreads = [(x - centre)[cells].std() for x in (truth, samples[0], completer.complete(given))]
    return [covered.mean(), spreads[1] / spreads[0], spreads[2] / spreads[0]]


def new_data(folder: Path) -> None:
    names = ("beijing_pm25", "traffic", "electricity", "guangzhou", "climate", "bafu", "ETTh2")
    print_header(
        "RMSE of the last month", "Model", "Refit", "`complete`, to refit", "30 updates, to refit"
    )
    for name in names:
        for model in ("auto", "kabin"):
            run = functools.partial(_last_month, name, model)
            refit, *others = cases.remembered(folder, f"month-{name}-{model}", run)
            print_row(name, model, f"{refit:#.3g}", *(f"{x / refit:.2f}" for x in others))
    print_header("100 samples", "Daily totals covered", "Spread, to the truth's", "The mean fill's")
    for name in ("beijing_pm25", "traffic", "ETTh2"):
        covered, *spreads = cases.remembered(
            folder, f"totals-{name}", functools.partial(_daily_totals, name)
        )
        print_row(name, f"{covered:.0%}", *(f"{x:.2f}" for x in spreads))


def rolling(truth: np.ndarray, day: int) -> dict[str, list[float]]:
    """Over the last 168 steps of the last mode, by the steps forecast at a time: RMSE, that of
    repeating the last day and the last week, and the least and greatest coverage by horizon."""
    first, time = truth.shape[-1] - _WEEK, truth.ndim - 1
    completer, found = ft.Completer(progress=False).fit(truth[..., :first], time=time), {}
    for now in range(first, truth.shape[-1], 2):
        found[now - first] = np.array(completer.forecast(6, interval=0.9))
        cells = np.argwhere(~np.isnan(truth[..., now : now + 2]))
        cells[:, -1] += now
        completer.update(ft.Observations(cells, truth[*cells.T], (*truth.shape[:-1], now + 2)))
    actual, results = truth[..., first:], {}
    rivals = [_repeated(truth, first, period) for period in (day, 7 * day)]
    for steps in (2, 4, 6):
        values, low, high = np.concatenate(
            [found[x][..., :steps] for x in range(0, _WEEK, steps)], axis=-1
        )
        scored = ~np.isnan(actual) & ~np.isnan(values)
        covered = np.where(scored, (low <= actual) & (actual <= high), np.nan)
        by_horizon = np.nanmean(covered.reshape(-1, steps), axis=0)
        errors = [metrics.rmse(actual[scored], x[scored]) for x in (values, *rivals)]
        results[str(steps)] = [*errors, by_horizon.min(), by_horizon.max()]
    return results


def _repeated(truth: np.ndarray, first: int, period: int) -> np.ndarray:
    """It looks further back past a gap, and takes the least value if it finds none."""
    found = np.full(truth[..., first:].shape, np.nan)
    for back in range(period, first, period):
        found = np.where(np.isnan(found), truth[..., first - back : -back], found)
    return np.nan_to_num(found, nan=np.nanmin(truth))


def forecasts(folder: Path) -> None:
    def run(name: str) -> dict[str, list[float]]:
        truth = masks.dense(name) if name == "nyc_taxi" else masks.matrix(name).T
        return rolling(truth, 144 if name == "guangzhou" else 24)

    print_header("RMSE", "2 steps", "4 steps", "6 steps", "Last day", "Last week", "Coverage")
    for name in ("nyc_taxi", "traffic", "electricity", "guangzhou", "beijing_pm25", "ETTh2"):
        found = cases.remembered(folder, f"forecasts-{name}", functools.partial(run, name))
        table = np.array(list(found.values()))
        errors = (f"{x:#.3g}".rstrip(".") for x in (*table[:, 0], *table[0, 1:3]))
        print_row(name, *errors, f"{table[:, 3].min():.0%} to {table[:, 4].max():.0%}")


def _table(name: str, seed: int) -> list[float]:
    truth, rng = getattr(datasets, f"load_{name}")().data, np.random.default_rng(seed)
    truth, hidden = rng.permutation(truth), rng.random(truth.shape) < 0.2
    centre, scale = truth.mean(axis=0), 1 if name == "digits" else truth.std(axis=0)
    given = np.where(hidden, np.nan, truth)
    with warnings.catch_warnings(action="ignore"):
        fills = [
            ft.Imputer(time=False).fit_transform(given),
            imputers.iterative(given),
            centre + scale * KNNImputer().fit_transform((given - centre) / scale),
        ]
    return [metrics.rmse((truth / scale)[hidden], (fill / scale)[hidden]) for fill in fills]


def plain_tables(folder: Path) -> None:
    print_header("RMSE", "`ft.Imputer`", "`IterativeImputer`", "`KNNImputer`")
    for name in ("iris", "wine", "diabetes", "breast_cancer", "digits"):
        runs = {f"table-{name}-{seed}": functools.partial(_table, name, seed) for seed in range(5)}
        errors = np.mean([cases.remembered(folder, *run) for run in runs.items()], axis=0)
        print_row(name, *(f"{x:.3f}" for x in errors))
