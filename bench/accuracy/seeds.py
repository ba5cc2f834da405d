"""Whether the default depends on its seed where whole fibres are missing."""

import functools
from pathlib import Path

import numpy as np

import fasttucker as ft
from bench.accuracy import cases, generated, masks
from bench.accuracy.runs import print_header, print_row
from fasttucker import metrics


def _days(name: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """Series × day × hour, with the series scaled to differ a hundredfold."""
    table = masks.matrix(name)[: 24 * count]
    sizes = rng.permutation(np.geomspace(1, 100, table.shape[1]))
    return ((table - np.nanmin(table, axis=0)) * sizes).T.reshape(-1, count, 24)


# Fibres lie along the last mode.
TENSORS = {
    "guangzhou_small": lambda _: masks.dense("guangzhou_small").transpose(1, 2, 0),
    "beijing_pm25, scaled": functools.partial(_days, "beijing_pm25", 120),
    "traffic, scaled": functools.partial(_days, "traffic", 70),
    "electricity, scaled": functools.partial(_days, "electricity", 70),
    "Generated car parks": generated.car_parks,
    "Generated metro flows": generated.metro,
    "Generated trips": generated.trips,
    "Generated sea temperatures": generated.sea,
}


def measure(name: str, seed: int) -> tuple[float, float]:
    """The RMSE, and the coverage of 90% intervals."""
    rng = np.random.default_rng(0)
    truth = TENSORS[name](rng)
    hidden = rng.random((*truth.shape[:2], 1)) < 0.4
    completer = ft.Completer(seed=seed, progress=False).fit(np.where(hidden, np.nan, truth))
    cells = np.argwhere(hidden & ~np.isnan(truth))
    actual = truth[*cells.T]
    low, high = completer.interval(cells)
    covered = (low <= actual) & (actual <= high)
    return metrics.rmse(actual, completer.predict(cells)), covered.mean()


def seeds(folder: Path) -> None:
    print_header("40% of fibres hidden", "RMSE for seeds 0 to 4", "Worst over best", "Coverage")
    for name in TENSORS:
        errors, coverage = np.transpose(
            [
                cases.remembered(folder, f"seeds-{name}-{x}", functools.partial(measure, name, x))
                for x in range(5)
            ]
        )
        listed = ", ".join(f"{x:.4g}" for x in errors)
        print_row(name, listed, f"{errors.max() / errors.min():.2f}", f"{coverage.mean():.0%}")
