"""What the commands print: a few lines for people, or JSON."""

import contextlib
import functools
import inspect
import json
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from fasttucker.cli.commands import app

_SHOWN_VARIABLES, _SHOWN_SUSPECTS = 12, 3
Report = dict[str, Any]


def status(activity: str) -> contextlib.AbstractContextManager[Any]:
    """A spinner, on a terminal only."""
    return (
        Console(stderr=True).status(activity) if sys.stderr.isatty() else contextlib.nullcontext()
    )


def printable(text: str, encoding: str | None = None) -> str:
    """One line that cannot drive a terminal, whatever the labels in it hold."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line.encode(encoding or "utf-8", "replace").decode(encoding or "utf-8")


def with_flags(text: str) -> str:
    """A message with its keywords, which stand in backticks, as the command line spells them."""

    def flag(found: re.Match[str]) -> str:
        name, setting = found[1].replace("_", "-"), found[2]
        if found[1] not in _keywords():
            return found[0]
        if setting == "False":
            return "--month-first" if name == "day-first" else f"--no-{name}"
        return f"--{name}" + ("" if setting in (None, "True") else " " + setting.strip("'"))

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, text)


@functools.cache
def _keywords() -> set[str]:
    commands = (command.callback for command in app.registered_commands)
    return {name for run in commands if run for name in inspect.signature(run).parameters}


def show(report: Report, as_json: bool) -> None:
    if "data" in report:
        notes = [with_flags(note) for note in report["data"]["notes"]]
        report = report | {"data": report["data"] | {"notes": notes}}
    if as_json:
        print(json.dumps(_finite(report), indent=2))
        return
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    for part in _parts(report):
        console.print(
            _text(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str)
        )


def _parts(report: Report) -> Iterator[str | Table]:
    if "data" in report:
        yield from _what_was_read(report["data"])
    if "validation" in report:
        yield _what_was_chosen(report)
        yield _held_out_errors(report)
        yield from _suspects(report)
    if "results" in report:
        split = f"{report['observed']:,} entries, tested on the other {report['test']:,}"
        yield f"Fitted on {split} ({report['gaps']} gaps)"
        yield _comparison(report["results"])
    if "output" in report:
        counts = [
            f"{report[key]:,} values {key}" for key in ("filled", "predicted") if key in report
        ]
        yield ": ".join([f"Wrote {report['output']}", *counts])


def _what_was_read(data: Report) -> Iterator[str]:
    modes = data["modes"]
    shape = " x ".join(f"{mode['size']:,}" + _name(mode) for mode in modes)
    empty = [f"{mode['empty_rows']:,} of {mode['name']}" for mode in modes if mode["empty_rows"]]
    yield f"Read {data['entries']:,} values in {shape} (density {100 * data['density']:.3g}%)"
    yield f"  duplicates averaged: {data['duplicates']:,}; empty rows: {', '.join(empty) or 'none'}"
    yield from (f"  {note}" for note in data["notes"])


def _name(mode: Report) -> str:
    return "" if mode["name"].removeprefix("mode").isdecimal() else f" {mode['name']}"


def _what_was_chosen(report: Report) -> str:
    names = [mode["name"] for mode in report["data"]["modes"]]
    blend = sorted(report["blend"].items(), key=lambda item: -item[1])
    shares = [f"{share:.0%} {name}" for name, share in blend if share >= 0.005]
    choices = [
        report["model"]
        + (f" ({', '.join(shares)})" if len(shares) > 1 or report["model"] == "auto" else "")
    ]
    choices += [f"{key} {report[key]}" for key in ("rank", "transform") if report.get(key)]
    if report["ordered_modes"]:
        choices.append(
            "ordered along " + ", ".join(names[mode] for mode in report["ordered_modes"])
        )
    return "Model: " + "; ".join(choices)


def _held_out_errors(report: Report) -> Table:
    validation = report["validation"]
    variables = validation["variables"] or [validation | {"name": report["data"]["value"]}]
    keys = ("mae", "rmse", "interpolation_rmse")
    rows = [
        [row["name"], f"{row['entries']:,}", *(_figure(row[k]) for k in keys)] for row in variables
    ]
    return _table(["Held-out error", "entries", "MAE", "RMSE", "interpolation's RMSE"], _cut(rows))


def _suspects(report: Report) -> Iterator[str]:
    if report["suspect_count"]:
        yield f"Suspect readings, kept in the data but not fitted: {report['suspect_count']:,}"
    for suspect in report["suspects"][:_SHOWN_SUSPECTS]:
        values = f"{_figure(suspect['value'])}, expected about {_figure(suspect['expected'])}"
        yield f"  {', '.join(suspect['labels'])}: {values}"


def _comparison(results: list[Report]) -> Table:
    keys, rows = ("mae", "rmse", "mre", "nre"), []
    for result in results:
        rows.append(
            [result["model"], *(_figure(result[k]) for k in keys), f"{result['seconds']:.1f}"]
        )
        rows += _cut(
            [[f"  {v['name']}", *(_figure(v[k]) for k in keys)] for v in result["variables"]]
        )
    return _table(["Test error", *map(str.upper, keys), "seconds"], rows)


def _cut(rows: list[list[str]]) -> list[list[str]]:
    rest = len(rows) - _SHOWN_VARIABLES
    return [*rows[:_SHOWN_VARIABLES], [f"  and {rest:,} more in --json"]] if rest > 0 else rows


def _table(header: list[str], rows: list[list[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for column, name in enumerate(header):
        table.add_column(name, justify="right" if column else "left")
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(text: str) -> Text:
    return Text(printable(text, sys.stdout.encoding))


def _figure(number: float | None) -> str:
    if number is None or math.isnan(number):
        return "-"
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e12 else f"{number:#.4g}"


def _finite(item: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(item, dict):
        return {key: _finite(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [_finite(part) for part in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item
