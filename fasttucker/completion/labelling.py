"""Between labels and the predictor: what labels tell a fit, and its report in their terms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fasttucker.completion.options import Options
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled


def with_hints(options: Options, data: Labelled) -> Options:
    """Add what the labels say about the modes that the user's options leave open."""
    settled = {*options.known_ordered, *options.unordered, options.variable_mode}
    variable_mode = options.variable_mode
    if variable_mode is None and data.variable_mode not in settled:
        variable_mode = data.variable_mode
    ordered, unordered = list(options.ordered), list(options.unordered)
    positions = dict(options.positions)
    for mode, axis in enumerate(data.axes):
        if mode in (*options.unordered, variable_mode):
            continue
        if axis.time or axis.labels.dtype.kind in "fM" or mode in settled:
            ordered += [] if mode in settled else [mode]
            if not axis.even:
                positions.setdefault(mode, axis.positions)
        elif axis.kind == "text" and not axis.of_columns and not _are_numbered(axis):
            unordered.append(mode)
    return replace(
        options,
        ordered=ordered,
        unordered=unordered,
        positions=positions,
        variable_mode=variable_mode,
    )


def labelled_report(
    report: dict[str, Any], axes: Sequence[Axis], summary: dict[str, Any]
) -> dict[str, Any]:
    validation = report["validation"]
    variables = [
        {"name": str(axes[report["variable_mode"]].labels[errors["row"]]), **errors}
        for errors in validation["variables"]
    ]
    suspects = [
        {"labels": [str(a.labels[row]) for a, row in zip(axes, at["index"], strict=True)], **at}
        for at in report["suspects"]
    ]
    named = {"validation": validation | {"variables": variables}, "suspects": suspects}
    return {"data": summary, **report, **named}


def _are_numbered(axis: Axis) -> bool:
    """Labels such as "week 3" may be in order. The alphabet is no order."""
    return axis.labels.str.replace(r"\d+", "", regex=True).nunique() == 1
