"""The commands that write a file. Each checks its arguments and outputs before it fits anything."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from filelock import FileLock

from fasttucker.checks import check_choice, check_level, check_whole
from fasttucker.cli import summary
from fasttucker.cli.settings import check_outputs, draw, new_completer, open_for, saved_completer
from fasttucker.completion.completer import Completer
from fasttucker.io.options import Extent, ReadOptions, take_settings
from fasttucker.io.questions import Questions
from fasttucker.io.write import numbered

_MOST_SAMPLES = 1000


def impute(
    data: Path, output: Path, overwrite: bool, plot: Path | None, json: bool,
    interval: float | None, marks: bool, samples: int | None, model_file: Path | None,
    features: list[str] | None, **settings: Any,
) -> None:  # fmt: skip
    layout = take_settings(ReadOptions, settings)
    extent = take_settings(Extent, settings)
    check_level("--interval", interval)
    outputs = [output]
    if samples is not None:
        outputs = numbered(output, check_whole("--samples", samples, 1, _MOST_SAMPLES))
        if interval is not None:
            raise ValueError("give --samples or --interval, not both")
    check_outputs([data, model_file], outputs, plot, overwrite, features)
    completer = saved_completer(model_file, **settings) if model_file else new_completer(**settings)
    source = open_for([completer], data, layout, features)
    source.check_output(output, interval is not None, marks, extent)
    if samples is None:
        fills = [completer.impute(source, extent, interval, marks)]
    else:
        fills = completer.sample_fills(source, extent, samples, settings["seed"], marks)
    if plot and not completer.is_fitted:
        completer.fit(source)
    report = completer.report if completer.is_fitted and not model_file else {}
    with summary.status("writing"):
        draw(plot, completer, source.data, interval)
        for path, fill in zip(outputs, fills, strict=True):
            source.write(path, fill)
    written = {"filled": len(fills[0].values), "output": str(outputs[0])}
    copies = {} if samples is None else {"outputs": [str(path) for path in outputs]}
    summary.show(report | {"data": source.data.summary()} | written | copies, json)


def fit(
    data: Path, output: Path, overwrite: bool, plot: Path | None, json: bool,
    features: list[str] | None, **settings: Any,
) -> None:  # fmt: skip
    layout = take_settings(ReadOptions, settings)
    completer = new_completer(**settings)
    check_outputs([data], [output], plot, overwrite, features)
    source = open_for([completer], data, layout, features)
    draw(plot, completer.fit(source), source.data)
    completer.save(output)
    summary.show(completer.report | {"output": str(output)}, json)


def update(
    model: Path, data: Path, output: Path | None, overwrite: bool, json: bool,
    features: list[str] | None, device: str | None, refit: bool, **layout: Any,
) -> None:  # fmt: skip
    check_outputs([data], [output or model], None, overwrite, features)
    target = (output or model).expanduser().resolve()
    # Another update of this file waits, and then reads what this one has written.
    name = hashlib.sha256(os.fsencode(target)).hexdigest()[:32]
    with FileLock(Path(tempfile.gettempdir(), f"fasttucker-{name}.lock")):
        version = _version(target)
        completer = Completer.load(model, device)
        source = open_for([completer], data, ReadOptions(**layout), features)
        with summary.status("updating"):
            completer.update(source, refit)
        if _version(target) != version:  # The lock does not reach another machine.
            raise OSError(f"{target} was changed meanwhile; run this update again")
        completer.save(target)
    found = {key: completer.report[key] for key in ("suspect_count", "suspects", "level_shifts")}
    taken = {"taken in": len(source.data), "output": str(output or model)}
    summary.show({"data": source.data.summary()} | found | taken, json)


def _version(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def predict(
    model: Path, queries: Path, output: Path, overwrite: bool, json: bool,
    interval: float | None, unknown: str, device: str | None, **layout: Any,
) -> None:  # fmt: skip
    check_level("--interval", interval)
    check_choice("--unknown", unknown, ("error", "average"))
    check_outputs([model, queries], [output], None, overwrite)
    with summary.status("predicting"):
        completer = Completer.load(model, device)
        asked = Questions(
            queries, completer.axes, completer.schema, ReadOptions(**layout), unknown == "average"
        )
        asked.check_output(output, interval is not None)
        asked.write(output, *completer.answer(asked.indices, True, interval))
    summary.show({"predicted": len(asked.indices), "output": str(output)}, json)


def forecast(
    model: Path, output: Path, steps: int, overwrite: bool, json: bool,
    interval: float | None, given: Path | None, device: str | None,
) -> None:  # fmt: skip
    check_level("--interval", interval)
    check_outputs([model, given], [output], None, overwrite)
    with summary.status("forecasting"):
        source, fill = Completer.load(model, device).forecast_fill(steps, interval, given)
        source.check_output(output, interval is not None)
        source.write(output, fill)
    summary.show({"forecast": len(fill.values), "output": str(output)}, json)
