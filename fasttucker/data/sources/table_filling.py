"""A table with its gaps filled: the same rows, columns and spelling, and the missing steps."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_string_dtype

from fasttucker.data.groups import flat_keys
from fasttucker.data.layout import Extent, Layout
from fasttucker.data.sources import gaps
from fasttucker.data.sources.base import Fill, round_into
from fasttucker.data.sources.tables import Table
from fasttucker.data.text.cells import (
    as_text,
    distinct,
    first_rows,
    fresh_name,
    index_as_columns,
    is_text,
    name_key,
    text_column,
)
from fasttucker.data.text.numbers import decimal_places, spell_numbers
from fasttucker.data.writers import PARQUET, TEXT, check_format, format_of, write_table

# On an irregular axis, series share their steps only if most of the grid is there.
_SHARED_STEPS = 0.5


class TableSource(Table):
    """A table file. `metadata` is a Parquet file's, to be written back."""

    metadata: Any = None

    def gaps(self, extent: Extent) -> np.ndarray:
        data, (count, width) = self.data, self.codes.shape
        added = self._missing_rows(extent)
        gaps.check_size(len(added) * len(self.value_columns))
        unknown = np.ones((len(added), len(self.value_columns)), bool)
        rows, columns = np.nonzero(np.concatenate([np.isnan(self.values), unknown]))
        cells = np.concatenate([self.codes, added])[rows]
        if data.order > width:
            cells = np.column_stack([cells, self.column_rows[columns]])
        wanted = np.ones(len(cells), bool)
        if extent.add_rows != "all":
            series = [mode for mode in range(data.order) if mode not in data.time_modes]
            wanted = gaps.in_measured_series(data, cells, series if data.time_modes else [-1])
            # A row that is there just for its one value asks for that value.
            wanted |= (rows < count) & (data.order == width)
            if skipped := np.count_nonzero(~wanted & (rows < count)):
                data.notes.append(f"left {skipped:,} cells empty in series that have no value")
        return gaps.within_max_gap(data, cells[wanted], extent.max_gap)

    def filled(self, fill: Fill) -> pd.DataFrame:
        return self._filled(fill, numbers_as_text=self.dialect is not None)

    def check_output(self, path: Path, interval: bool) -> None:
        check_format(path, TEXT + PARQUET, "a table")

    def write(self, path: Path, fill: Fill) -> None:
        as_text = self.dialect is not None and format_of(path) not in PARQUET
        write_table(self._filled(fill, as_text), path, self.dialect, self.metadata)

    def _missing_rows(self, extent: Extent) -> np.ndarray:
        width, data = self.codes.shape[1], self.data
        time = [mode for mode in data.time_modes if mode < width]
        if extent.add_rows == "all":
            return gaps.Grid(self.codes, data.shape[:width], range(width)).absent()
        if extent.add_rows == "none" or not time:
            return self.codes[:0]
        grid = gaps.Grid(self.codes, data.shape[:width], time)
        if gaps.is_huge(grid.size, len(self.codes)):
            why = f"every step of every series would make {grid.size:,}"
        elif len(self.codes) <= _SHARED_STEPS * grid.size and not all(
            data.axes[mode].regular or data.axes[mode].kind == "text" for mode in time
        ):
            why = "the times are irregular, and the series do not share them"
        else:
            return self._plausible(grid.absent(), time)
        data.notes.append(f"added no rows: {why} (see --add-rows all)")
        return self.codes[:0]

    def _plausible(self, added: np.ndarray, time: list[int]) -> np.ndarray:
        """With time in several modes, stay between the first and last steps, and out of week 53."""
        if len(time) == 1:
            return added
        seen, steps = (flat_keys(rows, self.data.shape, time) for rows in (self.codes, added))
        wanted = (seen.min() <= steps) & (steps <= seen.max())
        for mode in (mode for mode in time if name_key(self.data.axes[mode].name) == "week"):
            wanted &= (self.data.axes[mode].labels[added[:, mode]] != 53) | np.isin(steps, seen)
        return added[wanted]

    def _filled(self, fill: Fill, numbers_as_text: bool) -> pd.DataFrame:
        count, width = self.codes.shape
        both = np.concatenate([self.codes, fill.indices[:, :width]])
        groups, total = gaps.number_groups(both, self.data.shape, range(width))
        new = np.arange(groups[:count].max() + 1, total)
        added = both[first_rows(groups, total)[new]]
        # Each output row's group; the rows that were left out get a spare one with no fill.
        row_groups = np.concatenate([np.full(len(self.frame), total), new])
        row_groups[self.rows] = groups[:count]
        known = np.full((len(row_groups), len(self.value_columns)), np.nan)
        known[self.rows] = self.values

        def spread(numbers: np.ndarray) -> np.ndarray:
            by_group = np.full((total + 1, self.data.shape[-1] if self._is_wide else 1), np.nan)
            by_group[groups[count:], fill.indices[:, -1] if self._is_wide else 0] = numbers
            by_row = by_group[row_groups[:, None], self.column_rows if self._is_wide else 0]
            return np.where(np.isnan(known), by_row, np.nan)

        estimates, ends = spread(fill.values), [spread(end) for end in fill.interval or ()]
        columns = self._with_added_rows(added)
        extra: dict[str, pd.Series] = {}
        for k, name in enumerate(self.value_columns):
            places, is_new = decimal_places(self.values[:, k]), ~np.isnan(estimates[:, k])
            column = self.frame[name]
            spelled = numbers_as_text or (self.dialect is None and is_string_dtype(column.dropna()))
            places = places if spelled or places == 0 else None
            numbers = {name: _rounded(estimates[:, k], places, np.round)}
            for suffix, end, rounding in zip(
                ("low", "high"), ends, (np.floor, np.ceil), strict=False
            ):
                numbers[f"{name}_{suffix}"] = _rounded(end[:, k], places, rounding)
            cells = {
                key: spell_numbers(part, places, self.decimal) if spelled else pd.Series(part)
                for key, part in numbers.items()
            }
            if is_text(column) and not spelled:
                column = pd.Series(known[: len(column), k])
            columns[name] = _merged(column, cells.pop(name), is_new)
            extra |= ({f"{name}_filled": pd.Series(is_new)} if fill.marks else {}) | cells
        frame = pd.DataFrame(
            dict(enumerate([*map(columns.get, self.frame.columns), *extra.values()]))
        )
        names = [fresh_name(name, self.frame.columns) for name in extra]
        frame.columns = self.header.append(pd.Index(names)) if names else self.header
        return frame.take(self._row_order(added)).reset_index(drop=True) if len(added) else frame

    @property
    def _is_wide(self) -> bool:
        return self.data.order > self.codes.shape[1]

    def _with_added_rows(self, added: np.ndarray) -> dict[str, pd.Series]:
        """The other columns than the values. New rows copy what their labels determine."""
        frame, (count, width) = self.frame, self.codes.shape
        names = [name for name in frame.columns if name not in self.value_columns]
        if not len(added):
            return {name: frame[name].reset_index(drop=True) for name in names}
        both, own_rows = np.concatenate([self.codes, added]), np.arange(len(frame))
        columns, data_rows = {}, frame.iloc[self.rows]
        for mode, axis in enumerate(self.data.axes[:width]):
            donors = first_rows(self.codes[:, mode], len(axis))
            new = np.flatnonzero(donors < 0)
            before = np.maximum.accumulate(np.where(donors < 0, 0, np.arange(len(axis))))
            like = data_rows[list(axis.columns)].iloc[donors[before[new]]]
            spelled = axis.spell(new, like, data_rows) if len(new) else {}
            donors = self.rows[donors]
            donors[new] = len(frame) + np.arange(len(new))
            for name in axis.columns:
                column = _extended(frame[name], spelled[name]) if len(new) else frame[name]
                columns[name] = _taken(column, np.concatenate([own_rows, donors[added[:, mode]]]))
        series = [mode for mode in range(width) if mode not in self.data.time_modes]
        keys = [
            gaps.number_groups(both, self.data.shape, modes)
            for modes in (*([mode] for mode in series), series, self.data.time_modes)
            if all(mode < width for mode in modes)
        ]
        for name in (name for name in names if name not in columns):
            cells, sources = _cell_codes(data_rows[name]), np.full(len(added), -1)
            for groups, total in keys:
                # With one row a group, anything is "determined".
                if total < count and gaps.is_determined(cells, groups[:count], total):
                    donors = first_rows(groups[:count], total)[groups[count:]]
                    sources = np.where(donors < 0, -1, self.rows[donors])
                    break
            columns[name] = _taken(frame[name], np.concatenate([own_rows, sources]))
        return columns

    def _row_order(self, added: np.ndarray) -> np.ndarray:
        """Keep the rows in their order, and put each new one beside its neighbour in time."""
        (count, width), shape = self.codes.shape, self.data.shape
        time = [mode for mode in self.data.time_modes if mode < width] or [width - 1]
        both = np.concatenate([self.codes, added])
        series = flat_keys(both, shape, [mode for mode in range(width) if mode not in time])
        steps = flat_keys(both, shape, time)
        steps *= -1 if np.sign(np.diff(steps[:count])).sum() < 0 else 1
        by_series = np.count_nonzero(np.diff(series[:count])) <= np.count_nonzero(
            np.diff(steps[:count])
        )
        order = np.lexsort((steps, series) if by_series else (series, steps))
        old, places = order < count, np.arange(len(order))
        before = np.maximum.accumulate(np.where(old, places, -1))
        after = np.minimum.accumulate(np.where(old, places, len(order))[::-1])[::-1]
        run = (series if by_series else steps)[order]
        leads = (before < 0) | ((run[before] != run) & (after < len(order)))
        anchors = np.where(leads, after, before)
        beside = np.concatenate([np.arange(len(self.frame)), np.zeros(len(added), int)])
        offsets = np.zeros(len(beside), int)
        new = order[~old] - count + len(self.frame)
        beside[new], offsets[new] = self.rows[order[anchors[~old]]], (places - anchors)[~old]
        return np.lexsort((offsets, beside))


class FrameSource(TableSource):
    """A pandas frame, whose index may hold labels."""

    def __init__(self, frame: pd.DataFrame, layout: Layout) -> None:
        self._index, self._columns = frame.index, frame.columns
        flat, self._levels = index_as_columns(frame)
        super().__init__(flat, layout)

    def filled(self, fill: Fill) -> pd.DataFrame:
        frame = super().filled(fill)
        labels, frame = frame.iloc[:, : self._levels], frame.iloc[:, self._levels :]
        if frame.shape[1] == len(self._columns):
            frame.columns = self._columns
        if len(frame) == len(self._index):
            frame.index = self._index
        elif self._levels:
            index = pd.MultiIndex.from_frame(labels, names=self._index.names)
            frame.index = index if self._levels > 1 else index.get_level_values(0)
        return frame


def _rounded(numbers: np.ndarray, places: int | None, rounding: Any) -> np.ndarray:
    return numbers if places is None else rounding(numbers * 10.0**places) / 10.0**places


def _cell_codes(column: pd.Series) -> np.ndarray:
    try:
        codes, cells = distinct(column)
    except (TypeError, NotImplementedError):  # Lists and the like are never copied.
        return np.arange(len(column))
    return pd.factorize(cells, use_na_sentinel=False)[0][codes]


def _taken(column: pd.Series, rows: np.ndarray) -> pd.Series:
    """The cells at `rows`, with an empty cell for -1. Whole numbers stay whole."""
    if column.dtype.kind in "biu" and isinstance(column.dtype, np.dtype) and (rows < 0).any():
        column = column.convert_dtypes()
    return pd.Series(column.array.take(rows, allow_fill=True), dtype=column.dtype)


def _extended(column: pd.Series, cells: Any) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(column.dtype.categories.dtype)
    new = pd.Series(cells).astype(column.dtype)
    return pd.concat([column, new], ignore_index=True)


def _merged(column: pd.Series, estimates: pd.Series, is_new: np.ndarray) -> pd.Series:
    """The column, grown to the length of `estimates`, with those where `is_new`."""
    if column.dtype == estimates.dtype and is_text(column):
        old = [*as_text(column).chunks, pa.nulls(len(is_new) - len(column), pa.string())]
        return text_column(pc.if_else(is_new, as_text(estimates), pa.chunked_array(old)))
    new = estimates[is_new]
    if not is_text(column):
        plain: Any = getattr(column.dtype, "numpy_dtype", column.dtype)
        new = pd.Series(round_into(new.to_numpy(), np.dtype(plain)))
    rows = np.where(np.arange(len(is_new)) < len(column), np.arange(len(is_new)), -1)
    rows[is_new] = len(column) + np.arange(len(new))
    return _taken(_extended(column, new), rows)
