"""Fitting one model to one split, and laying results out as a table."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.accuracy import cases
from fasttucker import Completer, metrics
from fasttucker.data.observations import Observations


def measure(name: str, train: Observations, test: Observations, **options: Any) -> dict[str, Any]:
    """Test errors, the coverage of 90% intervals, and the processor time of the fit."""
    start = time.process_time()
    predictor = Completer(progress=False, **options).fit(train)
    seconds = time.process_time() - start
    predicted, (low, high) = predictor.predict(test.indices), predictor.interval(test.indices)
    covered = (low <= test.values) & (test.values <= high)
    deciles = np.array_split(covered[np.argsort(predicted, kind="stable")], 10)
    return {
        **metrics.score(test.values, predicted),
        "by_variable": cases.rmse_by_variable(name, test, predicted),
        "coverage": covered.mean(),
        "worst_decile": min(decile.mean() for decile in deciles),
        "seconds": seconds,
        "report": predictor.report,
    }


def on_split(
    folder: Path, name: str, observed: float, gaps: Any, label: str, **options: Any
) -> dict[str, Any]:
    def run() -> dict[str, Any]:
        return measure(name, *cases.split(name, observed, gaps), **options)

    return cases.remembered(folder, f"{name}-{observed}-{gaps}-{label}", run)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
