"""From a table and its schema to labelled observations."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.checks import MAX_MODES
from fasttucker.data.groups import determining_rows, flat_keys
from fasttucker.io.formats.tables import TableFile
from fasttucker.io.infer import margins, modes
from fasttucker.io.infer.axes import axis_notes, build_axis, column_axis, row_axis
from fasttucker.io.infer.sentinels import drop_sentinels
from fasttucker.io.infer.table import infer_schema
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import ReadOptions
from fasttucker.io.schema import Schema
from fasttucker.io.text import categories, cells, parse_numbers

_FEW_VARIABLES = 32


@dataclass(frozen=True, eq=False)
class Table:
    """A long or wide table, as it was read.

    Attributes:
        flatten: A function that gives the `frame`: all the rows, under distinct names in text.
        rows: The positions in `frame` of the rows that hold data, as totals do not.
        codes: Each such row's coordinates in the modes that columns spell.
        values: Its numbers.
        column_rows: If the value columns are one more mode, the last, their rows on it.
        carried: Some columns, each with the positions of the cells that their subject gave.
    """

    flatten: Any
    rows: np.ndarray
    codes: np.ndarray
    values: np.ndarray
    data: Labelled
    column_rows: Any
    carried: Any = ()

    @cached_property
    def frame(self) -> pd.DataFrame:
        return self.flatten()

    @property
    def width(self) -> int:
        """How many modes the columns spell."""
        return self.codes.shape[1]

    @property
    def time_modes(self) -> list[int]:
        """Those that the rows run along."""
        return [mode for mode in self.data.time_modes if mode < self.width]


def read_rows(file: TableFile, layout: ReadOptions) -> Table:
    """Infer the schema from the rows that hold data, unless it is fitted, and apply it."""
    frame = cells.with_text_names(file.flat)
    empty = cells.empty_rows(frame)
    if empty.all():
        if frame.empty or not layout.fitted:
            raise ValueError("the table has no rows")
        empty = ~empty
    text = margins.margin_rows(frame, layout.markers)
    schema = infer_schema(frame[~spare] if (spare := empty | text).any() else frame, layout)
    schema = replace(schema, container="pandas" if file.indexed else "file")
    if not file.indexed and empty.any():
        # Where no column has labels, an empty row is a step with nothing known.
        empty &= bool(schema.modes) | np.logical_and.accumulate(empty[::-1])[::-1]
        frame = frame[~empty]
        text = text[~empty]
    notes: list[str] = []
    encoded = _encode(frame, schema.labels)
    rows = np.flatnonzero(~margins.rows_without_data(frame, encoded, schema.values, text, notes))
    if not len(rows):
        raise ValueError("no row has all its labels")
    carried = _carry(schema, frame, rows, notes)
    body = frame
    if len(rows) < len(frame):
        body = frame.iloc[rows]
        encoded = _encode(body, schema.labels)
    separator = getattr(file.dialect, "separator", ",")
    schema, values = _read_values(schema, body, layout, separator, notes)
    counted = file.indexed and cells.is_numbered(file.frame)
    built = _read_labels(schema, body, layout, encoded) or [
        row_axis(file.frame.index[rows] if counted else pd.Index(rows), layout)
    ]
    axes, columns = map(list, zip(*built, strict=True))
    codes = np.stack(columns, 1, dtype=np.int32)
    if not layout.case_sensitive:
        modes.merge_spellings(axes, codes, notes)
    mode = modes.variable_mode(axes, codes, body)
    data, column_rows = observations(schema, axes, codes, values, layout, mode)
    data.notes[:0] = notes
    others = body[schema.others or []]
    if schema.modes:
        data.features = modes.label_features(others, axes, codes, layout)
    if layout.modes is None and not layout.fitted:
        modes.check_key(data, others)
    return Table(lambda: frame, rows, codes, values, data, column_rows, carried)


def observations(
    schema: Schema, axes: Any, codes: np.ndarray, values: Any, layout: ReadOptions, mode: Any = None
) -> tuple[Labelled, Any]:
    """The entries of some rows, and any rows of their columns. Sentinels in `values` become NaN."""
    known = ~np.isnan(values)
    variables = mode
    column_rows = None
    # New data may have just one of the fitted value columns.
    if len(schema.values) == 1 < len(axes) and not layout.fitted_columns:
        indices = codes if known.all() else codes[known[:, 0]]
    elif len(axes) >= MAX_MODES:
        raise ValueError(f"with the value columns as one, there are over {MAX_MODES} modes")
    else:
        axis, column_rows = column_axis(schema.values, axes, layout)
        lines, places = known.nonzero()
        indices = np.column_stack([codes[lines], column_rows[places]])
        variables = None if axis.time else len(axes)
        few = schema.categories or len(axis) <= _FEW_VARIABLES
        mode = variables if few and len(axis) > 1 else None
        axes = [*axes, axis] if axes[1:] else [axes[0].given_as(codes[:, 0]), axis]
    schema = replace(schema, value="value" if schema.values[1:] else schema.values[0])
    data = Labelled(indices, values.ravel() if known.all() else values[known], axes, schema, mode)
    data.notes = axis_notes(axes)
    if (marked := drop_sentinels(data, variables, layout)).any():
        values.flat[np.flatnonzero(known)[marked]] = np.nan
    # Repeated coordinates are averaged only now that the sentinels are out.
    if column_rows is None or pd.Index(flat_keys(codes, data.shape[:-1])).has_duplicates:
        data.average_duplicates()
    return data, column_rows


def _encode(frame: pd.DataFrame, names: list[str]) -> Any:
    with ThreadPoolExecutor() as pool:
        each = pool.map if len(frame) > cells.MANY_CELLS else map
        return dict(zip(names, each(cells.distinct, [frame[x] for x in names]), strict=True))


def _carry(schema: Schema, frame: pd.DataFrame, rows: np.ndarray, notes: list[str]) -> Any:
    """Put each subject's constants in all its rows. Returns the cells that this filled."""
    carried = {}
    for name, subject in schema.constants.items():
        subjects = cells.cell_codes(frame[subject].iloc[rows])
        codes = cells.cell_codes(frame[name].iloc[rows], schema.missing or ())
        # In new data, a fitted constant may have changed.
        donors = determining_rows(codes, subjects, codes >= 0)
        if donors is not None and (filled := (codes < 0) & (donors[subjects] >= 0)).any():
            carried[name] = rows[filled]
            sources = np.arange(len(frame))
            sources[rows[filled]] = rows[donors[subjects[filled]]]
            frame[name] = frame[name].array[sources]
            notes.append(
                f"copied {filled.sum():,} cells of {name!r} from rows of the same {subject!r}"
            )
    return list(carried.items())


def _read_values(
    schema: Schema, frame: pd.DataFrame, layout: ReadOptions, separator: str, notes: list[str]
) -> tuple[Schema, np.ndarray]:
    """The numbers, and the schema with their decimal mark and their categories."""
    decimal = layout.decimal or (schema.decimal if separator == ";" else None)
    found = dict(schema.categories)
    numeric = [name for name in schema.values if name not in found]
    values, decimal = parse_numbers(frame[numeric], layout.markers, decimal, separator, notes)
    for place, name in enumerate(schema.values):
        if name in found:
            codes, found[name] = categories.encode(frame[name], layout.markers, found[name])
            values = np.insert(values, place, codes, 1)
    return replace(schema, decimal=decimal, categories=found), values


def _read_labels(schema: Schema, frame: pd.DataFrame, layout: ReadOptions, encoded: Any) -> Any:
    built = []
    for mode in schema.modes:
        series = math.prod(len(encoded[name][1]) for name in encoded if name not in mode)
        time = mode in schema.time if schema.time else None
        series *= not schema.coordinate
        built.append(build_axis(frame[list(mode)], layout, time, encoded[mode[0]], series))
    # Beside dates, a column of years (of birth, of a model) is not a second time.
    dated = not schema.time and any(axis.kind == "date" for axis, _ in built)
    for mode, (axis, rows) in enumerate(built):
        if dated and axis.kind == "number" and axis.labels[0] >= 1800:
            built[mode] = replace(axis, time=False), rows
    return built
