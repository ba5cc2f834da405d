"""Hiding known entries, and scoring models on them."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fasttucker import metrics
from fasttucker.checks import check_choice, check_level
from fasttucker.cli import summary
from fasttucker.cli.settings import check_outputs, draw, new_completer, open_for
from fasttucker.completion.completer import Completer
from fasttucker.completion.labelling import with_hints
from fasttucker.completion.options import Options
from fasttucker.completion.validation.holdout import hide_like_gaps
from fasttucker.io.labels.labelled import Labelled, find_mode
from fasttucker.io.options import ReadOptions, take_settings


class Trial(NamedTuple):
    model: str
    predicted: np.ndarray
    seconds: float
    variable_mode: int | None


def evaluate(
    data: Path, observed: float, gaps: Any, gap_mode: str | None, gap_length: int | None,
    split_seed: int, plot: Path | None, json: bool, model: list[str] | None,
    features: list[str] | None, **settings: Any,
) -> None:  # fmt: skip
    layout = take_settings(ReadOptions, settings)
    names = [name for given in model or ["auto"] for name in given.split(",")]
    completers = [new_completer(model=name, **settings) for name in names]
    check_level("--observed", observed)
    check_choice("--gaps", gaps, ("auto", "random", "fibres", "blocks"))
    if gaps == "auto" and (gap_mode or gap_length):
        raise ValueError("--gap-mode and --gap-length are for --gaps fibres or blocks")
    check_outputs([data], [], plot, features=features)
    whole = open_for(completers, data, layout, features).data
    if gaps == "auto":
        kept, test = hide_like_gaps(whole, 1 - observed, split_seed, with_hints(Options(), whole))
    else:
        mode = None if gap_mode is None else find_mode(whole.axes, gap_mode)
        kept, test = whole.split(
            observed, 1 - observed, seed=split_seed, gaps=gaps, mode=mode, length=gap_length
        )
    if not len(kept) or not len(test):
        raise ValueError(
            f"observing {observed:g} of {len(whole)} entries with {gaps} gaps leaves none to "
            + ("test on" if len(kept) else "fit")
        )
    trials = [run_trial(completer, kept, test) for completer in completers]
    draw(plot, completers[0], Labelled.of(kept))
    show_trials(trials, whole, Labelled.of(test), gaps, json)


def run_trial(completer: Completer, kept: Any, test: Any) -> Trial:
    start = time.perf_counter()
    predicted = completer.fit(kept).predict(test)
    seconds = time.perf_counter() - start
    return Trial(completer.options.model, predicted, seconds, completer.report["variable_mode"])


def show_trials(
    trials: list[Trial], whole: Labelled, test: Labelled, gaps: str, json: bool
) -> None:
    # Every model is judged on the same variables, whichever of them found the mode.
    mode = next((trial.variable_mode for trial in trials if trial.variable_mode is not None), None)
    results = [
        {
            "model": trial.model,
            **metrics.score(test.values, trial.predicted),
            "seconds": trial.seconds,
            "variables": _by_variable(test, trial.predicted, mode),
        }
        for trial in trials
    ]
    split = {"observed": len(whole) - len(test), "test": len(test), "gaps": gaps}
    summary.show({"data": whole.summary(), **split, "results": results}, json)


def _by_variable(test: Labelled, predicted: np.ndarray, mode: int | None) -> list[dict[str, Any]]:
    if mode is None:
        return []
    order = np.argsort(test.indices[:, mode], kind="stable")
    rows, starts = np.unique(test.indices[order, mode], return_index=True)
    return [
        {"name": str(test.axes[mode].labels[row]), **metrics.score(test.values[at], predicted[at])}
        for row, at in zip(rows, np.split(order, starts[1:]), strict=True)
    ]
