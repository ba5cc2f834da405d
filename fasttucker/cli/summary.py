"""What the commands print: a few lines for people, or JSON."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator
from typing import Any

from fasttucker.cli.commands import with_flags

_SHOWN_VARIABLES = 12
_SHOWN_SUSPECTS = 3
Report = dict[str, Any]
Table = list[list[str]]  # The first row is the header.


def status(activity: str) -> contextlib.AbstractContextManager[Any]:
    """A spinner, on a terminal only."""
    if not sys.stderr.isatty():
        return contextlib.nullcontext()
    from rich.console import Console

    return Console(stderr=True).status(activity)


def printable(text: str, encoding: str | None = None) -> str:
    """One line that cannot drive a terminal, whatever the labels in it hold."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line.encode(encoding or "utf-8", "replace").decode(encoding or "utf-8")


def show(report: Report, as_json: bool) -> None:
    if "data" in report:
        notes = [with_flags(note) for note in report["data"]["notes"]]
        report = report | {"data": report["data"] | {"notes": notes}}
    if as_json:
        print(json.dumps(_finite(report), indent=2))
        return
    for part in _parts(report):
        if isinstance(part, str):
            print(printable(part, sys.stdout.encoding))
        else:
            _print_table(part)


def _parts(report: Report) -> Iterator[str | Table]:
    if "data" in report:
        yield from _what_was_read(report["data"])
    if "validation" in report:
        yield _what_was_chosen(report)
        yield _held_out_errors(report)
        yield from _errors_by_gap(report["validation"].get("gaps", []))
        yield from _suspects(report)
    if "results" in report:
        split = f"{report['observed']:,} entries, tested on the other {report['test']:,}"
        gaps = "gaps like its own" if report["gaps"] == "auto" else f"{report['gaps']} gaps"
        yield f"Fitted on {split} ({gaps})"
        yield _comparison(report["results"])
    if "output" in report:
        keys = ("filled", "predicted", "forecast", "taken in")
        counts = [f"{report[key]:,} values {key}" for key in keys if key in report]
        more = f" to {report['outputs'][-1]}" if report.get("outputs", [])[1:] else ""
        yield ": ".join([f"Wrote {report['output']}{more}", *counts])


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
    return [["Held-out error", "entries", "MAE", "RMSE", "interpolation's RMSE"], *_cut(rows)]


def _errors_by_gap(kinds: list[Report]) -> Iterator[Table]:
    if len(kinds) > 1:
        rows = [
            [gap["kind"], f"{gap['share']:.0%}", _figure(gap["mae"]), _figure(gap["rmse"])]
            for gap in kinds
        ]
        yield [["By kind of gap", "share", "MAE", "RMSE"], *rows]


def _suspects(report: Report) -> Iterator[str]:
    if report["suspect_count"]:
        yield f"Suspect readings, kept in the data but not fitted: {report['suspect_count']:,}"
    for suspect in report["suspects"][:_SHOWN_SUSPECTS]:
        values = f"{_figure(suspect['value'])}, expected about {_figure(suspect['expected'])}"
        yield f"  {', '.join(suspect['labels'])}: {values}"


def _comparison(results: list[Report]) -> Table:
    keys = "mae", "rmse", "mre", "nre"
    rows = []
    for result in results:
        rows.append(
            [result["model"], *(_figure(result[k]) for k in keys), f"{result['seconds']:.1f}"]
        )
        rows += _cut(
            [[f"  {v['name']}", *(_figure(v[k]) for k in keys)] for v in result["variables"]]
        )
    return [["Test error", *map(str.upper, keys), "seconds"], *rows]


def _cut(rows: list[list[str]]) -> list[list[str]]:
    rest = len(rows) - _SHOWN_VARIABLES
    return [*rows[:_SHOWN_VARIABLES], [f"  and {rest:,} more in --json"]] if rest > 0 else rows


def _print_table(rows: Table) -> None:
    # Rich takes long to import, so only the commands that print a table load it.
    import rich.console
    import rich.table
    import rich.text

    table = rich.table.Table(box=None, pad_edge=False)
    for column, name in enumerate(rows[0]):
        table.add_column(name, justify="right" if column else "left")
    for row in rows[1:]:
        table.add_row(*(rich.text.Text(printable(cell, sys.stdout.encoding)) for cell in row))
    rich.console.Console(highlight=False, width=None if sys.stdout.isatty() else 200).print(table)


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
