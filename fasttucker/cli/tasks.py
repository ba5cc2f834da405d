"""What the commands do. Each checks its arguments and outputs before it fits anything."""

import ast
import time
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker import metrics
from fasttucker.checks import check_level
from fasttucker.cli import summary
from fasttucker.completion.completer import Completer
from fasttucker.data import synthetic
from fasttucker.data.splits import hide
from fasttucker.io.atomic import atomic, check_writable
from fasttucker.io.form import Form
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import Extent, ReadOptions, take_settings
from fasttucker.io.questions import Questions
from fasttucker.io.read import open_source, read
from fasttucker.io.text.cells import find_column, listing
from fasttucker.io.write import check_format, format_of

_DEMO_OBSERVED = 0.1


def demo(plot: Path | None, json: bool) -> None:
    _check_outputs([], None, plot)
    data = read(synthetic.traffic())
    completers = [Completer("auto"), Completer("kabin", lr=0.01), Completer("interpolate")]
    kept, test = hide(data, _DEMO_OBSERVED)
    data.notes.append("made-up trips by origin, destination and hour; a first run also compiles")
    _compare(completers, data, kept, test, "random", plot, json)


def impute(
    data: Path, output: Path, overwrite: bool, plot: Path | None, json: bool,
    interval: float | None, marks: bool, **settings: Any,
) -> None:  # fmt: skip
    layout, extent = take_settings(ReadOptions, settings), take_settings(Extent, settings)
    completer = _completer(**settings)
    check_level("--interval", interval)
    _check_outputs([data], output, plot, overwrite)
    with summary.status("reading"):
        source = open_source(data, layout)
        source.check_output(output, interval is not None)
    if plot:
        completer.fit(source.data)
    fill = completer.impute(source, extent, interval, marks)
    report = completer.report if completer.is_fitted else {"data": source.data.summary()}
    with summary.status("writing"):
        _draw(plot, completer, source.data, interval)
        source.write(output, fill)
    summary.show(report | {"filled": len(fill.values), "output": str(output)}, json)


def fit(
    data: Path, output: Path, overwrite: bool, plot: Path | None, json: bool, **settings: Any
) -> None:
    layout = take_settings(ReadOptions, settings)
    completer = _completer(**settings)
    _check_outputs([data], output, plot, overwrite)
    with summary.status("reading"):
        observed = open_source(data, layout).data
    _draw(plot, completer.fit(observed), observed)
    completer.save(output)
    summary.show(completer.report | {"output": str(output)}, json)


def predict(
    model: Path, queries: Path, output: Path, overwrite: bool, json: bool,
    interval: float | None, device: str | None, **layout: Any,
) -> None:  # fmt: skip
    check_level("--interval", interval)
    _check_outputs([model, queries], output, None, overwrite)
    with summary.status("predicting"):
        completer = Completer.load(model, device)
        value, predictor = completer.report["data"]["value"], completer.predictor
        questions = Questions(queries, completer.axes, Form(value), ReadOptions(**layout))
        questions.check_output(output, interval is not None)
        ends = () if interval is None else predictor.interval(questions.indices, interval)
        questions.write(output, predictor.predict(questions.indices), ends)
    summary.show({"predicted": len(questions.indices), "output": str(output)}, json)


def evaluate(
    data: Path, observed: float, gaps: Any, gap_mode: str | None, gap_length: int | None,
    split_seed: int, plot: Path | None, json: bool, model: list[str] | None, **settings: Any,
) -> None:  # fmt: skip
    layout = take_settings(ReadOptions, settings)
    names = [name for given in model or ["auto"] for name in given.split(",")]
    completers = [_completer(model=name, **settings) for name in names]
    _check_outputs([data], None, plot)
    with summary.status("reading"):
        whole = open_source(data, layout).data
    kept, test = hide(whole, observed, gaps, split_seed, _find_mode(whole, gap_mode), gap_length)
    _compare(completers, whole, kept, test, gaps, plot, json)


def _compare(
    completers: list[Completer], whole: Labelled, kept: Any, test: Any, gaps: str,
    plot: Path | None, json: bool,
) -> None:  # fmt: skip
    results = []
    for completer in completers:
        start = time.perf_counter()
        predicted = completer.fit(kept).predict(test)
        seconds = time.perf_counter() - start
        errors = metrics.score(test.values, predicted)
        results.append(
            ({"model": completer.options.model, **errors, "seconds": seconds}, predicted)
        )
    # Every model is judged on the same variables, whichever of them found the mode.
    found = (completer.report["variable_mode"] for completer in completers)
    mode = next((mode for mode in found if mode is not None), None)
    rows = [row | {"variables": _by_variable(test, values, mode)} for row, values in results]
    _draw(plot, completers[0], kept)
    split = {"observed": len(kept), "test": len(test), "gaps": gaps}
    summary.show({"data": whole.summary(), **split, "results": rows}, json)


def _by_variable(test: Labelled, predicted: np.ndarray, mode: int | None) -> list[dict[str, Any]]:
    if mode is None:
        return []
    order = np.argsort(test.indices[:, mode], kind="stable")
    rows, starts = np.unique(test.indices[order, mode], return_index=True)
    return [
        {"name": str(test.axes[mode].labels[row]), **metrics.score(test.values[at], predicted[at])}
        for row, at in zip(rows, np.split(order, starts[1:]), strict=True)
    ]


def _completer(
    rank: str | None, bounds: str | None, extra: list[str] | None, **options: Any
) -> Completer:
    if rank is not None:
        ranks = _numbers(rank, int, "--rank must be a whole number, or one per mode")
        options["rank"] = ranks[0] if len(ranks) == 1 else ranks
    if bounds is not None:
        problem = "--bounds must be LOW,HIGH, of which one may be left out"
        options["bounds"] = _numbers(bounds, lambda x: float(x) if x else None, problem)
        if len(options["bounds"]) != 2:
            raise ValueError(f"{problem}, not {bounds!r}")
    for setting in extra or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {setting!r}")
        try:
            options[name.replace("-", "_")] = ast.literal_eval(text)
        except (SyntaxError, ValueError):
            options[name.replace("-", "_")] = {"true": True, "false": False}.get(text, text)
    return Completer(**options)


def _numbers(text: str, convert: Any, problem: str) -> tuple[Any, ...]:
    try:
        return tuple(convert(part) for part in text.split(","))
    except ValueError:
        raise ValueError(f"{problem}, not {text!r}") from None


def _find_mode(data: Labelled, name: str | None) -> int | None:
    names = [axis.name for axis in data.axes]
    if name is None or name.isdecimal():
        return None if name is None else int(name)
    if (found := find_column(name, names)) is None:
        raise ValueError(f"there is no mode {name!r}; the modes are {listing(names)}")
    return names.index(found)


def _check_outputs(
    inputs: Sequence[Path], output: Path | None, plot: Path | None, overwrite: bool = False
) -> None:
    if plot is not None:
        check_format(plot, (".png", ".svg", ".pdf"), "a plot")
        import_module("fasttucker.plots")
        if output is not None and plot.resolve() == output.resolve():
            raise ValueError("--plot and --output name the same file")
    for path in filter(None, (output, plot)):
        path = path.expanduser()
        check_writable(path)
        existing = [other for other in map(Path.expanduser, inputs) if other.exists()]
        if not overwrite and path.exists() and any(map(path.samefile, existing)):
            raise ValueError(f"{path} is an input; give --overwrite to replace it")


def _draw(
    path: Path | None, completer: Completer, data: Labelled, level: float | None = None
) -> None:
    if path is not None:
        figure = import_module("fasttucker.plots").overview(completer, data, level or 0.9)
        with atomic(path) as draft:
            figure.savefig(draft, format=format_of(path)[1:], dpi=120)
