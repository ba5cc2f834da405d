"""Between labels and the predictor: what labels tell a fit, and its report in their terms."""

import json
from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from fasttucker.checks import MAX_MODE_SIZE
from fasttucker.completion.options import Options
from fasttucker.io.labels.axes import Axis, Kind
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


def _axis_state(axis: Axis) -> tuple[dict[str, Any], np.ndarray]:
    meta = {
        field.name: getattr(axis, field.name) for field in fields(axis) if field.name != "labels"
    }
    if axis.kind == "text":
        return meta, np.frombuffer(json.dumps(axis.labels.tolist()).encode(), np.uint8)
    if isinstance(axis.labels, pd.DatetimeIndex):
        meta["zoned"] = axis.labels.tz is not None
        return meta, axis.labels.to_numpy("M8[us]").astype(np.int64)
    if axis.kind == "index":
        return meta, np.array([axis.labels[0], len(axis)], np.int64)
    return meta, axis.labels.to_numpy()


def _axis(meta: dict[str, Any], array: np.ndarray) -> Axis:
    meta, kind = dict(meta), meta["kind"]
    columns = tuple(meta.pop("columns"))
    if kind not in get_args(Kind) or array.ndim != 1:
        raise ValueError("a mode is of no known kind")
    labels: pd.Index
    if kind == "text":
        labels = pd.Index(json.loads(array.tobytes()), dtype=object)
    elif kind == "date":
        labels = pd.DatetimeIndex(array.astype("M8[us]"), tz="UTC" if meta.pop("zoned") else None)
    elif kind == "index":
        start, size = array.tolist()
        labels = pd.RangeIndex(start, start + min(size, MAX_MODE_SIZE))
    else:
        labels = pd.Index(array.astype(np.float64 if array.dtype.kind == "f" else np.int64))
    names = [meta["name"], *columns, *(labels if kind == "text" else ())]
    if not labels.is_unique or not all(isinstance(name, str) for name in names):
        raise ValueError("a mode's labels are repeated or malformed")
    return Axis(labels=labels, columns=columns, **meta)
