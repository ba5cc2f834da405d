"""From a table to labelled observations."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from fasttucker.checks import MAX_MODES
from fasttucker.io.form import Form
from fasttucker.io.gaps import is_determined, number_groups
from fasttucker.io.labels.axes import Axis, Labels, Rows
from fasttucker.io.labels.building import build_axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.labels.names import time_rank
from fasttucker.io.options import ReadOptions
from fasttucker.io.tables.roles import assign_roles
from fasttucker.io.text.cells import (
    as_text,
    cell_error,
    distinct,
    empty_rows,
    first_rows,
    is_blank,
    is_text,
    listing,
    matches,
    name_key,
    with_text_names,
)
from fasttucker.io.text.dates import looks_like_dates
from fasttucker.io.text.delimited import Dialect
from fasttucker.io.text.numbers import ANY_NUMBER, parse_numbers

VARIABLE = "variable"
_SUMMARY = r"\s*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|mean|合计|合計):?\s*"
_VARIABLE_NAMES = "parameter|param|variable|pollutant|indicator|measure|metric|analyte|element"
_FEW_VARIABLES = 32
_MANY_REPEATS = 0.5
Encoded = dict[str, tuple[np.ndarray, pd.Series]]


class Table:
    """A long or wide table.

    Attributes:
        frame: All the rows, under distinct names in text. `header` has the names as they came.
        rows: The positions in `frame` of the rows that hold data, as totals do not.
        codes: Each such row's coordinates in the modes that columns spell.
        values: Its numbers. Several columns of them are one more mode, the last.
    """

    def __init__(
        self, frame: pd.DataFrame, layout: ReadOptions, dialect: Dialect | None = None
    ) -> None:
        self.header, self.dialect = frame.columns, dialect
        self.frame = frame = with_text_names(frame)
        self.notes: list[str] = []
        empty = empty_rows(frame)
        if len(empty) == len(frame):
            raise ValueError("the table has no rows")
        roles = assign_roles(frame.drop(frame.index[empty]) if len(empty) else frame, layout)
        self.value_columns = roles.values
        if dialect is not None and len(empty):
            # Where no column has labels, an empty row is a step with nothing known.
            trailing = empty + np.arange(len(empty), 0, -1) == len(frame)
            self.frame = frame = frame.drop(frame.index[empty if roles.modes else empty[trailing]])

        labels = [name for group in roles.modes for name in group]
        encoded = _encode(frame, labels)
        aside = self._rows_without_data(encoded)
        self.rows = np.flatnonzero(~aside)
        if aside.any():
            frame = frame[~aside]
            encoded = _encode(frame, labels)
        if not len(frame):
            raise ValueError("no row has all its labels")
        separator = dialect.separator if dialect else ","
        self.values, self.decimal = parse_numbers(frame[roles.values], layout, separator)

        time = roles.time
        built = [
            build_axis(
                frame[list(group)], layout, group in time if time else None, encoded[group[0]]
            )
            for group in roles.modes
        ] or [(replace(Axis.counting(0, len(frame)), name="row", time=True), Rows(self.rows))]
        axes = _prefer_dates([axis for axis, _ in built]) if not time else [b[0] for b in built]
        self.codes = np.stack([codes for _, codes in built], axis=1, dtype=np.int32)
        self.data = self._observations(axes, layout)
        self._check_spellings(encoded)
        if layout.modes is None:
            self._check_guessed_modes(axes)
        for axis in axes:
            if axis.kind == "text" and not axis.time and time_rank(axis.name) is not None:
                self.notes.append(f"{axis.name!r} holds no dates that are known, so it is not time")

    def _check_guessed_modes(self, axes: list[Axis]) -> None:
        names = listing(axis.name for axis in axes)
        if self.data.duplicates > _MANY_REPEATS * len(self.data):
            raise ValueError(f"many rows share their labels in {names}; name the --modes")
        if all(axis.time and not axis.regular for axis in axes):
            # Series that each keep their own clock never share a time, and so look like one.
            for name in self.frame.columns.difference([*self.value_columns, *axes[0].columns]):
                if 1 < len(distinct(self.frame[name])[1]) <= len(self.frame) / 3:
                    raise ValueError(f"cannot tell whether {name!r} names series; name the --modes")

    def _observations(self, axes: list[Axis], layout: ReadOptions) -> Labelled:
        names = self.value_columns
        if len(names) == 1 and len(axes) > 1:
            variable_mode = self._variable_mode(axes)
            data = Labelled(self.codes, self.values[:, 0], axes, Form(names[0]), variable_mode)
        else:
            axis, self.column_rows = _column_axis(names, axes, layout)
            if len(axes) >= MAX_MODES:
                raise ValueError(f"with the value columns as one, there are over {MAX_MODES} modes")
            if len(axes) == 1:
                axes = [axes[0].given_as(Rows(self.codes[:, 0]))]
            rows, columns = np.nonzero(~np.isnan(self.values))
            indices = np.column_stack([self.codes[rows], self.column_rows[columns]])
            is_variable = 1 < len(names) <= _FEW_VARIABLES and axis.kind == "text" and not axis.time
            data = Labelled(
                indices,
                self.values[rows, columns],
                [*axes, axis],
                Form(names[0] if len(names) == 1 else "value"),
                len(axes) if is_variable else None,
            )
        data.notes = self.notes
        return data

    def _variable_mode(self, axes: list[Axis]) -> int | None:
        """The mode that is named like a variable, or that decides a column of units."""
        named = [
            m for m, axis in enumerate(axes) if re.fullmatch(_VARIABLE_NAMES, name_key(axis.name))
        ]
        unit = next((name for name in self.frame if name_key(name) in ("unit", "units")), None)
        if named or unit is None:
            return named[0] if named else None
        units, spelled = distinct(self.frame[unit].iloc[self.rows])
        for mode in np.argsort([len(axis) for axis in axes]):
            if len(spelled) > 1 and is_determined(units, self.codes[:, mode], len(axes[mode])):
                return None if axes[mode].time else int(mode)
        return None

    def _rows_without_data(self, encoded: Encoded) -> np.ndarray:
        """Totals, units and footnotes. Any other row must have all its labels."""
        frame = self.frame
        unlabelled, totals = np.zeros((2, len(frame)), bool)
        for codes, cells in encoded.values():
            if (blank := is_blank(cells)).any():
                unlabelled |= blank[codes]
            if is_text(cells) and (summary := matches(as_text(cells), _SUMMARY)).any():
                rows, others = summary[codes], cells[~summary]
                last_alone = rows[-1] and rows.sum() == 1 and len(frame) > 3
                if last_alone or (
                    len(others)
                    and (
                        looks_like_dates(others)
                        or matches(as_text(others), ANY_NUMBER).mean() >= 0.5
                    )
                ):
                    totals |= rows
        doubtful = np.flatnonzero(unlabelled & ~totals)
        if len(doubtful):
            part = frame.iloc[doubtful]
            totals[doubtful] = _any_cell(part, _SUMMARY)
            measured = _any_cell(part[self.value_columns], rf"\s*({ANY_NUMBER})\s*")
            for row in doubtful[measured & ~totals[doubtful]][:1]:
                name = next(
                    n for n, (codes, cells) in encoded.items() if is_blank(cells)[codes[row]]
                )
                raise ValueError(
                    f"row {frame.index[row]} has a value but no label in column {name!r}"
                )
        for rows, why in ((totals, "a total"), (unlabelled & ~totals, "unlabelled")):
            if rows.any():
                self.notes.append(
                    f"left out as {why}: row {listing(frame.index[rows].tolist(), 5)}"
                )
        return unlabelled | totals

    def _check_spellings(self, encoded: Encoded) -> None:
        """Labels that differ in case are one, unless both have a row at the same coordinates."""
        for axis in self.data.axes[: self.codes.shape[1]]:
            if axis.kind != "text" or len(encoded[axis.name][1]) == len(axis):
                continue
            codes, cells = encoded[axis.name]
            cased, spellings = pd.factorize(cells)
            cased, merged = cased[codes], len(cells) - len(axis)
            self.notes.append(
                f"merged {merged:,} spelling(s) in column {axis.name!r} that differ from another "
                "only in case, outer spaces or a full stop"
            )
            if self.data.duplicates and len(spellings) > len(axis):
                groups, count = number_groups(
                    self.codes, self.data.shape, range(self.codes.shape[1])
                )
                first = cased[first_rows(groups, count)][groups]
                if (clash := np.flatnonzero(first != cased)).size:
                    raise cell_error(
                        self.frame[axis.name],
                        self.rows[clash[0]],
                        f"and {spellings[first[clash[0]]]!r} differ only in case but both have "
                        "this row; spell them alike, or give --case-sensitive",
                    )


def _encode(frame: pd.DataFrame, names: list[str]) -> Encoded:
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return dict(zip(names, pool.map(distinct, [frame[name] for name in names]), strict=True))


def _any_cell(frame: pd.DataFrame, pattern: str) -> Any:
    return np.any([matches(as_text(column), pattern) for _, column in frame.items()], axis=0)


def _prefer_dates(axes: list[Axis]) -> list[Axis]:
    """Beside dates, a column of years (of birth, of a model) is not a second time."""
    if not any(axis.kind == "date" for axis in axes):
        return axes
    return [
        replace(axis, time=False) if axis.kind == "number" and axis.labels[0] >= 1800 else axis
        for axis in axes
    ]


def _column_axis(
    names: list[str], axes: list[Axis], layout: ReadOptions
) -> tuple[Axis, np.ndarray]:
    """The value columns as a mode. They are time if they are dates or years and nothing else is."""
    name = VARIABLE + "_" * any(VARIABLE in axis.columns for axis in axes)
    if len(names) > 2 and not any(axis.time and axis.columns for axis in axes):
        axis, rows = build_axis(
            pd.DataFrame({name: names}), replace(layout, case_sensitive=True), None
        )
        if axis.time and len(set(rows)) == len(names):
            return replace(axis, of_columns=True).given_as(rows), rows
    axis = Axis(
        name,
        "text",
        Labels(pd.Index(names, dtype=object)),
        (name,),
        case_sensitive=True,
        of_columns=True,
    )
    return axis, np.arange(len(names), dtype=np.int32)
