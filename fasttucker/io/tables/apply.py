"""From a table and its schema to labelled observations."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fasttucker.checks import MAX_MODES
from fasttucker.data.groups import first_rows, flat_keys
from fasttucker.io.infer import modes
from fasttucker.io.infer.axes import axis_notes, build_axis, column_axis, row_axis
from fasttucker.io.infer.margins import Encoded, rows_without_data
from fasttucker.io.infer.sentinels import find_sentinels
from fasttucker.io.infer.spellings import merge_spellings
from fasttucker.io.labels.axes import Axis, Rows
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import ReadOptions
from fasttucker.io.schema import Schema
from fasttucker.io.text import categories
from fasttucker.io.text.cells import cell_codes, distinct
from fasttucker.io.text.numbers import parse_numbers

_FEW_VARIABLES = 32
_MANY_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class Table:
    """A long or wide table, as it was read.

    Attributes:
        flatten: Gives the `frame`: all the rows, under distinct names in text.
        rows: The positions in `frame` of the rows that hold data, as totals do not.
        codes: Each such row's coordinates in the modes that columns spell.
        values: Its numbers.
        column_rows: If the value columns are one more mode, the last, their rows on it.
        carried: For some columns, the positions of the cells that were copied from their subject.
    """

    flatten: Callable[[], pd.DataFrame]
    rows: np.ndarray
    codes: np.ndarray
    values: np.ndarray
    column_rows: Rows | None
    data: Labelled
    carried: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.flatten()

    @property
    def time_modes(self) -> list[int]:
        """Those that the rows run along."""
        return [mode for mode in self.data.time_modes if mode < self.codes.shape[1]]


def apply_schema(
    schema: Schema,
    frame: pd.DataFrame,
    margins: np.ndarray,
    layout: ReadOptions,
    separator: str,
    index: pd.Index,
) -> Table:
    """`margins` marks rows that hold no data, and `index` counts if no column has labels."""
    notes: list[str] = []
    encoded = _encode(frame, schema.labels)
    rows = np.flatnonzero(~rows_without_data(frame, encoded, schema.values, margins, notes))
    if not len(rows):
        raise ValueError("no row has all its labels")
    frame, carried = _carry(schema, frame, rows, notes)
    body = frame
    if len(rows) < len(frame):
        body = frame.iloc[rows]
        encoded = _encode(body, schema.labels)
    schema, values = _read_values(schema, body, layout, separator, notes)
    built = _read_labels(schema, body, layout, encoded) or [row_axis(index[rows], layout)]
    axes = [axis for axis, _ in built]
    codes = np.stack([own for _, own in built], axis=1, dtype=np.int32)
    if not layout.case_sensitive:
        axes = merge_spellings(axes, codes, notes)
    mode = modes.variable_mode(axes, codes, body)
    data, column_rows = observations(schema, axes, codes, values, layout, mode)
    data.notes[:0] = notes
    others = body[schema.others or []]
    if schema.modes:
        data.features = modes.label_features(others, axes, codes, layout)
    if layout.modes is None and not layout.fitted:
        modes.check_key(data, others)
    return Table(lambda: frame, rows, codes, values, column_rows, data, carried)


def observations(
    schema: Schema,
    axes: list[Axis],
    codes: np.ndarray,
    values: np.ndarray,
    layout: ReadOptions,
    mode: int | None = None,
) -> tuple[Labelled, Rows | None]:
    """The entries of some rows, and any rows of their columns. Sentinels in `values` become NaN."""
    known = ~np.isnan(values)
    variables = mode
    column_rows = None
    # New data may have just one of the fitted value columns.
    if len(schema.values) == 1 < len(axes) and not (
        layout.fitted and layout.fitted.axes[-1].of_columns
    ):
        indices = codes if known.all() else codes[known[:, 0]]
    elif len(axes) >= MAX_MODES:
        raise ValueError(f"with the value columns as one, there are over {MAX_MODES} modes")
    else:
        axis, column_rows = column_axis(schema.values, axes, layout)
        lines, places = np.nonzero(known)
        indices = np.column_stack([codes[lines], column_rows[places]])
        variables = None if axis.time else len(axes)
        mode = (
            variables
            if 1 < len(axis) <= (math.inf if schema.categories else _FEW_VARIABLES)
            else None
        )
        axes = [axes[0].given_as(Rows(codes[:, 0])), axis] if len(axes) == 1 else [*axes, axis]
    value = schema.values[0] if len(schema.values) == 1 else "value"
    data = Labelled(
        indices,
        values.ravel() if known.all() else values[known],
        axes,
        replace(schema, value=value),
        mode,
        True,
    )
    data.notes = axis_notes(axes)
    if (marked := find_sentinels(data, variables, layout)).any():
        data = data.without(marked)
        values.flat[np.flatnonzero(known)[marked]] = np.nan
    # Repeated coordinates are averaged only now that the sentinels are out.
    if column_rows is None or not pd.Index(flat_keys(codes, data.shape[:-1])).is_unique:
        data.average_duplicates()
    return data, column_rows


def _encode(frame: pd.DataFrame, names: list[str]) -> Encoded:
    with ThreadPoolExecutor() as pool:
        each = pool.map if len(frame) > _MANY_ROWS else map
        return dict(zip(names, each(distinct, [frame[name] for name in names]), strict=True))


def _carry(
    schema: Schema, frame: pd.DataFrame, rows: np.ndarray, notes: list[str]
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The frame with each subject's constants in all its rows, and the cells that this filled."""
    carried = {}
    for name, subject in schema.constants.items():
        subjects = cell_codes(frame[subject].iloc[rows])
        cells = cell_codes(frame[name].iloc[rows], schema.missing or ())
        known = cells >= 0
        donors = first_rows(subjects[known], subjects.max() + 1)[subjects]
        filled = ~known & (donors >= 0)
        # In new data, a fitted constant may have changed.
        if not filled.any() or np.any(cells[known] != cells[known][donors[known]]):
            continue
        carried[name] = rows[filled]
        sources = np.arange(len(frame))
        sources[carried[name]] = rows[known][donors[filled]]
        frame = frame.assign(**{name: frame[name].iloc[sources].set_axis(frame.index)})
        notes.append(f"copied {filled.sum():,} cells of {name!r} from rows of the same {subject!r}")
    return frame, carried


def _read_values(
    schema: Schema, frame: pd.DataFrame, layout: ReadOptions, separator: str, notes: list[str]
) -> tuple[Schema, np.ndarray]:
    """The numbers, and the schema with their decimal mark and their categories."""
    decimal = layout.decimal or (schema.decimal if separator == ";" else None)
    numeric = [name for name in schema.values if name not in schema.categories]
    values, decimal = parse_numbers(frame[numeric], layout.markers, decimal, separator, notes)
    found = {}
    for place, name in enumerate(schema.values if schema.categories else ()):
        if name in schema.categories:
            codes, found[name] = categories.encode(
                frame[name], layout.markers, schema.categories[name]
            )
            values = np.insert(values, place, codes, axis=1)
    return replace(schema, decimal=decimal, categories=found), values


def _read_labels(
    schema: Schema, frame: pd.DataFrame, layout: ReadOptions, encoded: Encoded
) -> list[tuple[Axis, Rows]]:
    built = []
    for mode in schema.modes:
        series = math.prod(len(encoded[name][1]) for name in schema.labels if name not in mode)
        time = mode in schema.time if schema.time else None
        series *= not schema.coordinate
        built.append(build_axis(frame[list(mode)], layout, time, encoded[mode[0]], series))
    # Beside dates, a column of years (of birth, of a model) is not a second time.
    dated = not schema.time and any(axis.kind == "date" for axis, _ in built)
    return [
        (replace(axis, time=False), rows)
        if dated and axis.kind == "number" and axis.labels[0] >= 1800
        else (axis, rows)
        for axis, rows in built
    ]
