"""From a table to labelled observations."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.checks import MAX_MODES
from fasttucker.io.form import Form
from fasttucker.io.labels.axes import Axis, Labels, Rows
from fasttucker.io.labels.building import build_axis, measured_axis, stray_notes
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.labels.names import time_rank
from fasttucker.io.notes import Assumption
from fasttucker.io.options import ReadOptions
from fasttucker.io.sentinels import find_sentinels
from fasttucker.io.tables import categories, columns
from fasttucker.io.tables.margins import Encoded, margin_rows, rows_without_data
from fasttucker.io.tables.roles import Roles, assign_roles
from fasttucker.io.tables.spellings import merge_spellings
from fasttucker.io.text.cells import distinct, empty_rows, listing, with_text_names
from fasttucker.io.text.delimited import Dialect
from fasttucker.io.text.numbers import parse_numbers

ROW = "row"
_FEW_VARIABLES = 32
_MANY_REPEATS = 0.5


class Table:
    """A long or wide table. `index` numbers its rows, and counts if no column has labels.

    Attributes:
        frame: All the rows, under distinct names in text. `header` has the names as they came.
        rows: The positions in `frame` of the rows that hold data, as totals do not.
        codes: Each such row's coordinates in the modes that columns spell.
        values: Its numbers. Several columns of them are one more mode, the last.
        fitted: The form of a model's own data, if this table is read like it.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        layout: ReadOptions,
        dialect: Dialect | None = None,
        index: pd.Index | None = None,
    ) -> None:
        self.header, self.dialect = frame.columns, dialect
        self.fitted = layout.fitted.form if layout.fitted else None
        self.frame = frame = with_text_names(frame)
        self.notes: list[str] = []
        empty, margins = empty_rows(frame), margin_rows(frame, layout.missing)
        if not len(frame) or (len(empty) == len(frame) and not self.fitted):
            raise ValueError("the table has no rows")
        spare = np.union1d(empty, margins) if len(empty) < len(frame) else margins
        roles = assign_roles(frame.drop(frame.index[spare]) if len(spare) else frame, layout)
        self.value_columns = roles.values
        if dialect is not None and 0 < len(empty) < len(frame):
            # Where no column has labels, an empty row is a step with nothing known.
            trailing = empty + np.arange(len(empty), 0, -1) == len(frame)
            margins = frame.index[margins].to_numpy()
            self.frame = frame = frame.drop(frame.index[empty if roles.modes else empty[trailing]])
            margins = frame.index.get_indexer(pd.Index(margins))

        labels = [name for group in roles.modes for name in group]
        encoded = _encode(frame, labels)
        aside = rows_without_data(frame, encoded, roles.values, margins, self.notes)
        self.rows = np.flatnonzero(~aside)
        if aside.any():
            frame = frame[~aside]
            encoded = _encode(frame, labels)
        if not len(frame):
            raise ValueError("no row has all its labels")
        found = self._read_values(frame, roles, layout)
        axes = self._read_labels(frame, roles, layout, encoded, index)
        others = [name for name in frame.columns if name not in {*labels, *roles.values}]
        is_long = len(roles.values) == 1 and len(axes) > 1
        mode = columns.variable_mode(axes, self.codes, frame) if is_long else None
        self.data = self._observations(axes, layout, Form(categories=found, others=others), mode)
        if others and labels:
            self.data.features = columns.label_features(frame[others], axes, self.codes, layout)
        if roles.guessed:
            self._check_guessed_modes(axes, others)
        for axis in axes:
            if axis.kind == "text" and not axis.time and time_rank(axis.name) is not None:
                note = f"{axis.name!r} holds no dates that are known, so it is not time"
                self.notes.append(Assumption(note))

    @property
    def is_wide(self) -> bool:
        return self.data.order > self.codes.shape[1]

    def _read_values(
        self, frame: pd.DataFrame, roles: Roles, layout: ReadOptions
    ) -> dict[str, list[str]]:
        """Returns the categories of the columns that have them."""
        separator = self.dialect.separator if self.dialect else ","
        if layout.decimal is None and self.fitted and self.dialect and separator == ";":
            layout = replace(layout, decimal=self.fitted.details.get("decimal"))
        numeric = [name for name in roles.values if name not in roles.categories]
        self.values, self.decimal = parse_numbers(frame[numeric], layout, separator, self.notes)
        found = {}
        for place, name in enumerate(roles.values):
            if name in roles.categories:
                known = self.fitted.categories.get(name, []) if self.fitted else []
                codes, found[name] = categories.encode(frame[name], layout.missing, known)
                self.values = np.insert(self.values, place, codes, axis=1)
        return found

    def _read_labels(
        self,
        frame: pd.DataFrame,
        roles: Roles,
        layout: ReadOptions,
        encoded: Encoded,
        index: pd.Index | None,
    ) -> list[Axis]:
        built = []
        for group in roles.modes:
            time = group in roles.time if roles.time else None
            axis, rows = build_axis(
                frame[list(group)], layout, time, encoded[group[0]], roles.measured
            )
            built.append((axis, rows))
        if not built:
            built = [_row_axis(len(frame), None if index is None else index[self.rows], layout)]
        axes = [axis for axis, _ in built]
        self.codes = np.stack([codes for _, codes in built], axis=1, dtype=np.int32)
        if not roles.time and any(axis.kind == "date" for axis in axes):
            # Beside dates, a column of years (of birth, of a model) is not a second time.
            years = [axis.kind == "number" and axis.labels[0] >= 1800 for axis in axes]
            axes = [replace(a, time=False) if y else a for a, y in zip(axes, years, strict=True)]
        return axes if layout.case_sensitive else merge_spellings(axes, self.codes, self.notes)

    def _observations(
        self, axes: list[Axis], layout: ReadOptions, form: Form, mode: int | None = None
    ) -> Labelled:
        names = self.value_columns
        form = replace(form, value=names[0] if len(names) == 1 else "value")
        if len(names) == 1 and len(axes) > 1:
            indices, values, grouping = self.codes, self.values[:, 0], mode
            known = np.flatnonzero(~np.isnan(values)) if np.isnan(values).any() else None
            if known is not None:
                indices, values = indices[known], values[known]
            lines = places = None
        else:
            axis, self.column_rows = columns.column_axis(names, axes, layout)
            if len(axes) >= MAX_MODES:
                raise ValueError(f"with the value columns as one, there are over {MAX_MODES} modes")
            if len(axes) == 1:
                axes = [axes[0].given_as(Rows(self.codes[:, 0]))]
            lines, places = np.nonzero(~np.isnan(self.values))
            indices = np.column_stack([self.codes[lines], self.column_rows[places]])
            values = self.values[lines, places]
            grouping = None if axis.time else len(axes)
            few = len(names) <= _FEW_VARIABLES or bool(form.categories)
            mode, axes = grouping if len(names) > 1 and few else None, [*axes, axis]
        marked, form = find_sentinels(indices, values, axes, grouping, form, layout, self.notes)
        if len(marked):
            values = values.copy()
            values[marked] = np.nan
            if lines is None or places is None:
                self.values[marked if known is None else known[marked], 0] = np.nan
            else:
                self.values[lines[marked], places[marked]] = np.nan
        data = Labelled(indices, values, axes, form, mode)
        self.notes += stray_notes(axes)
        data.notes = self.notes
        return data

    def _check_guessed_modes(self, axes: list[Axis], others: list[str]) -> None:
        names = listing(axis.name for axis in axes)
        if self.data.duplicates > _MANY_REPEATS * len(self.data):
            raise ValueError(f"many rows share their labels in {names}; name the `modes`")
        if all(axis.kind == "date" and not axis.regular for axis in axes):
            # Series that each keep their own clock never share a time, and so look like one.
            for name in others:
                if 1 < len(distinct(self.frame[name])[1]) <= len(self.frame) / 3:
                    raise ValueError(f"cannot tell whether {name!r} names series; name the `modes`")


def _row_axis(count: int, index: pd.Index | None, layout: ReadOptions) -> tuple[Axis, Rows]:
    """Without labels, the rows are time. Their own numbers may say where they start or lie."""
    axis = Axis(ROW, "index", Labels(pd.RangeIndex(count)), time=True, regular=True)
    if index is None or index.hasnans or not index.is_unique:
        return axis, Rows(np.arange(count))
    fitted, rising = layout.fitted_axis(ROW), index.is_monotonic_increasing
    counts = index.dtype.kind != "f" and rising and index[-1] - index[0] == count - 1
    if counts and (index[0] == 0 or not fitted or fitted.kind == "index"):
        labels = Labels(pd.RangeIndex(index[0], index[0] + count))
        return replace(axis, labels=labels), Rows(np.arange(count))
    if rising or index.dtype.kind == "f":
        return measured_axis(axis, index)
    return axis, Rows(np.arange(count))


def _encode(frame: pd.DataFrame, names: list[str]) -> Encoded:
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return dict(zip(names, pool.map(distinct, [frame[name] for name in names]), strict=True))
