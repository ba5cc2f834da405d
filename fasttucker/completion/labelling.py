"""Between labels and the predictor: what labels tell a fit, and its report in their terms."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fasttucker.completion.options import Options
from fasttucker.io.features import mode_features
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.text.cells import find_column, listing

# A bearing is also a machine's part, so that word must stand alone.
_DIRECTION = re.compile(
    r"(?i)^(?!.*(temp|speed|power|count|std))"
    r"(.*(wind.?dir|direction|heading|azimuth)|w.?dir|wd(?![a-z])|(\w+[ _])?bearing\W*_?(deg\S*)?$)"
)
_MOST_NAMES = 1000


def with_hints(options: Options, data: Labelled) -> Options:
    """Add what the labels say about the modes that the user's options leave open."""
    settled = {*options.known_ordered, *options.unordered, options.variable_mode}
    variable_mode = options.variable_mode
    names = [*_names(options.bounds), *_names(options.kinds)]
    if variable_mode is None and data.variable_mode not in settled:
        variable_mode = data.variable_mode
    if variable_mode is None and set(map(str, names)) - {data.value}:
        variable_mode = _mode_with(data, names, settled)
    ordered = list(options.ordered)
    unordered = list(options.unordered)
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
        time=options.time or [m for m in data.time_modes if m in {*ordered, *positions}],
        bounds=_by_row(options.bounds, data, variable_mode),
        kinds=_kinds(options.kinds, data, variable_mode),
        features=mode_features(data, options.features),
        ordered=ordered,
        unordered=unordered,
        positions=positions,
        variable_mode=variable_mode,
    )


def _names(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, Mapping) else []


def _mode_with(data: Labelled, names: list[Any], settled: set[Any]) -> int:
    """The mode whose labels these are. In an array that is a matrix's shorter mode."""
    modes = [mode for mode, axis in enumerate(data.axes) if not axis.time and mode not in settled]
    named = [
        m
        for m in modes
        if data.axes[m].kind != "index" and str(names[0]) in data.axes[m].labels.astype(str)
    ]
    if named or (data.order == 2 and modes):
        return named[-1] if named else min(reversed(modes), key=data.shape.__getitem__)
    raise ValueError(
        f"no mode has the label {names[0]!r} that `bounds` or `kinds` names; give `variable_mode`"
    )


def _by_row(setting: Any, data: Labelled, mode: int | None) -> Any:
    """A setting by variables' names, as one by their rows."""
    if not isinstance(setting, Mapping):
        return setting
    labels = [data.value] if mode is None else [*map(str, data.axes[mode].labels)]
    if mode is not None and [*map(str, setting)] == [data.value] and data.value not in labels:
        return setting[next(iter(setting))]
    found = {name: find_column(str(name), labels) for name in setting}
    for name in (name for name, label in found.items() if label is None):
        raise ValueError(f"there is no variable {name!r}; the variables are {listing(labels)}")
    return {labels.index(found[name]): x for name, x in setting.items()}  # type: ignore[arg-type]


def _kinds(given: Any, data: Labelled, mode: int | None) -> Any:
    """The user's kinds, over the categories that were read and directions known by name."""
    if isinstance(given := _by_row(given, data, mode), str):
        return given
    found = dict(data.kinds) if mode == data.variable_mode else {}
    labels = [data.value] if mode is None else data.axes[mode].labels[:_MOST_NAMES]
    for row in (row for row, label in enumerate(labels) if _DIRECTION.search(str(label))):
        values = data.values if mode is None else data.values[data.indices[:, mode] == row]
        if len(values) and values.min() >= 0 and 270 < values.max() <= 360:
            found.setdefault(row, "angle")
    return found | (given or {})


def labelled_report(
    report: dict[str, Any], axes: Sequence[Axis], summary: dict[str, Any]
) -> dict[str, Any]:
    validation = report["validation"]
    variables = [
        {"name": str(axes[report["variable_mode"]].labels[errors["row"]]), **errors}
        for errors in validation["variables"]
    ]
    named: dict[str, Any] = {"validation": validation | {"variables": variables}}
    for key in report.keys() & {"suspects", "level_shifts"}:
        named[key] = [{"labels": labels_at(axes, x["index"]), **x} for x in report[key]]
    return {"data": summary, **report, **named}


def labels_at(axes: Sequence[Axis], cell: Sequence[int]) -> list[str]:
    return [str(axis.labels[row]) for axis, row in zip(axes, cell, strict=True)]


def _are_numbered(axis: Axis) -> bool:
    """Labels such as "week 3" may be in order. The alphabet is no order."""
    return axis.labels.str.replace(r"\d+", "", regex=True).nunique() == 1
