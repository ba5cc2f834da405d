"""Each kind of gap on each development set: error, coverage, and the reported error's honesty."""

import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import fasttucker as ft
from bench.accuracy import cases, masks
from bench.accuracy.runs import print_header, print_row
from fasttucker import metrics


def hourly(array: np.ndarray) -> pd.DataFrame:
    times = pd.date_range("2020", periods=len(array), freq="h")
    return pd.DataFrame(array, times, [f"{chr(97 + at % 26)}{at}" for at in range(array.shape[1])])


def measure(name: str, kind: str, **options: Any) -> dict[str, float]:
    truth = masks.matrix(name)
    hidden = masks.MASKS[kind](truth.shape, np.random.default_rng(0))
    given, hidden = np.where(hidden, np.nan, truth), hidden & ~np.isnan(truth)
    cells, actual, start = np.argwhere(hidden), truth[hidden], time.process_time()
    completer = ft.Completer(progress=False, **options).fit(hourly(given))
    predicted = completer.predict(cells)
    seconds, (low, high) = time.process_time() - start, completer.interval(cells)
    covered, rmse = (low <= actual) & (actual <= high), metrics.rmse(actual, predicted)
    # The report describes the cells that are filled, and some empty columns stay empty.
    filled = completer.complete(hourly(given)).notna().to_numpy()[hidden]
    filled_rmse = metrics.rmse(actual[filled], predicted[filled]) if filled.any() else np.nan
    return {
        "rmse": rmse,
        "to_linear": rmse / metrics.rmse(actual, masks.interpolated(given)[hidden]),
        "coverage": covered.mean(),
        "top_coverage": covered[predicted >= np.quantile(predicted, 0.9)].mean(),
        "reported": completer.report["validation"]["rmse"] / filled_rmse,
        "seconds": seconds,
    }


def _runs(folder: Path, kinds: Any, names: Any, effort: str = "normal") -> pd.DataFrame:
    return pd.DataFrame(
        {
            (kind, name): cases.remembered(
                folder,
                f"gaps-{name}-{kind}-{effort}",
                functools.partial(measure, name, kind, effort=effort),
            )
            for kind in kinds
            for name in names
        }
    ).T


def _typical(ratios: pd.Series) -> str:
    return f"{np.exp(np.log(ratios).mean()):.2f}"


def gaps(folder: Path) -> None:
    runs = _runs(folder, masks.MASKS, masks.DEVELOPMENT)
    print_header("RMSE to linear; coverage", *masks.MASKS)
    for name in masks.DEVELOPMENT:
        own = (runs.loc[kind, name] for kind in masks.MASKS)
        print_row(name, *(f"{run.to_linear:.2f}; {run.coverage:.0%}" for run in own))
    print_header("Gaps", "RMSE to linear", "Coverage", "Of the top tenth", "Reported to true RMSE")
    for kind in masks.MASKS:
        own = runs.loc[kind]
        coverages = (f"{own[key].mean():.1%}" for key in ("coverage", "top_coverage"))
        print_row(kind, _typical(own.to_linear), *coverages, _typical(own.reported))


def effort(folder: Path) -> None:
    runs = functools.partial(_runs, folder, ["runs"], ["airq", "chlorine", "ETTh2", "beijing_pm25"])
    normal = runs()
    print_header("Effort", "RMSE to normal", "CPU seconds to normal")
    for name in ("fast", "best"):
        ratios = runs(name) / normal
        print_row(name, _typical(ratios.rmse), _typical(ratios.seconds))
