"""New entries beside the fitted ones: which are news, which to trust, and whose record they are."""

from dataclasses import dataclass, field, replace

import numpy as np

from fasttucker.completion.analysis.interventions import Interventions
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import Positions, axis_length
from fasttucker.completion.new_data import RowMap
from fasttucker.completion.predictor import Predictor
from fasttucker.data.groups import flat_keys
from fasttucker.data.observations import Observations


@dataclass(frozen=True)
class Batch:
    """A change to a `fitted` model's entries. All coordinates are on the axes as they have grown.

    Attributes:
        data: The entries to set.
        moved: For each mode, the grown row of each fitted row, or None if they all stay.
        fitted_rows: For each mode, the fitted row of each grown row, or −1.
        removed: The cells whose fitted entries no longer hold.
        positions: Of the uneven modes that have grown.
        features: Side information for the grown modes.
        is_unrelated: Whether it is another record, to which the fitted entries do not belong.
    """

    fitted: Predictor
    data: Observations
    moved: tuple[np.ndarray | None, ...]
    fitted_rows: tuple[np.ndarray, ...]
    types: VariableTypes
    removed: np.ndarray
    shifts: Interventions
    outliers: Interventions
    positions: Positions = field(default_factory=dict)
    features: dict[int, np.ndarray] = field(default_factory=dict)
    is_unrelated: bool = False

    @classmethod
    def of(
        cls, fitted: Predictor, data: Observations, moved: tuple[np.ndarray | None, ...]
    ) -> "Batch":
        shifts, outliers = (
            replace(x, cells=move(x.cells, moved)) for x in (fitted.shifts, fitted.outliers)
        )
        rows = tuple(np.full(size, -1) for size in data.shape)
        for own, places, size in zip(rows, moved, fitted.shape, strict=True):
            own[slice(size) if places is None else places] = np.arange(size)
        types = RowMap(rows).types(fitted.types)
        return cls(fitted, data, moved, rows, types, data.indices[:0], shifts, outliers)

    @classmethod
    def empty(cls, fitted: Predictor, shape: tuple[int, ...]) -> "Batch":
        nothing = Observations(np.zeros((0, len(shape)), np.int32), np.zeros(0), shape)
        return cls.of(fitted, nothing, (None,) * len(shape))

    @property
    def rows(self) -> range:
        """From the first record that it changes to the last."""
        rows = np.vstack([self.data.indices, self.removed])[:, self.fitted.metadata.records]
        return range(rows.min(), rows.max() + 1) if len(rows) else range(0)

    @property
    def grown_modes(self) -> set[int]:
        return set(np.flatnonzero(np.not_equal(self.data.shape, self.fitted.shape)))

    @property
    def is_in_place(self) -> bool:
        return all(rows is None for rows in self.moved)

    @property
    def steps_per_record(self) -> int:
        return axis_length(self.data.shape, self.fitted.gaps.axis[1:])

    def records_in(self, steps: int) -> int:
        return -(-steps // self.steps_per_record)

    def entries(self, indices: np.ndarray, values: np.ndarray) -> Observations:
        return Observations(indices, values, self.data.shape, assume_unique=True)

    def old(self, first: int, stop: int) -> Observations:
        """The fitted entries that still hold in these records, without their level shifts."""
        if self.is_unrelated or not (known := self.fitted.known):
            return self.data.take(slice(0))
        records = self.fitted.metadata.records
        if (moved := self.moved[records]) is not None:
            first, stop = np.searchsorted(moved, [first, stop]).tolist()
        old = known.data.take(known.in_rows(records, first, stop))
        old = self.entries(move(old.indices, self.moved), old.values)
        return old.take(matches(self.removed, old.indices) < 0)

    def readings(self, first: int, stop: int) -> Observations:
        """All that was fitted in these records, as it was read."""
        old = self.old(first, stop)
        rows = self.outliers.cells[:, self.fitted.metadata.records]
        aside = self.outliers.take((first <= rows) & (rows < stop))
        values = old.values + self.shifts.total(old.indices, old.shape, self.fitted.gaps.axis)
        return self.entries(np.vstack([old.indices, aside.cells]), np.append(values, aside.values))

    def is_other_record(self) -> bool:
        """Whether most of the entries contradict the fitted ones at the same coordinates. A model
        that kept none goes by its intervals."""
        data = self.data.take(slice(None, None, 1 + len(self.data) // 1000))
        if self.fitted.known:
            old = values_at(self.readings(self.rows.start, self.rows.stop), data.indices)
            # One value may be stored in two precisions, and any two dry days agree.
            agrees = np.isclose(old, data.values, 1e-6, 0)
            return bool((~agrees & ~np.isnan(old)).sum() > (agrees & (old != 0)).sum())
        data = data.take(np.flatnonzero((data.indices < self.fitted.shape).all(axis=1)))
        low, high = self.fitted.interval(data.indices)
        return bool(((data.values < low) | (data.values > high)).sum() > len(data) / 3)


def move(indices: np.ndarray, moved: tuple[np.ndarray | None, ...]) -> np.ndarray:
    """Fitted coordinates on the grown axes."""
    indices = indices.copy()
    for column, rows in zip(indices.T, moved, strict=True):
        if rows is not None:
            column[:] = rows[column]
    return indices


def matches(cells: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The place of each coordinate among the cells, or −1."""
    if not len(cells) or not len(indices) or (indices.min(axis=0) > cells.max(axis=0)).any():
        return np.full(len(indices), -1)
    both = np.vstack([cells, indices])
    keys, asked = np.split(flat_keys(both, (both.max(axis=0) + 1).tolist()), [len(cells)])
    order = np.argsort(keys, kind="stable")
    found = order[np.searchsorted(keys, asked, sorter=order).clip(max=len(cells) - 1)]
    return np.where(keys[found] == asked, found, -1)


def values_at(data: Observations, indices: np.ndarray) -> np.ndarray:
    """NaN where there is no entry."""
    return np.append(data.values, np.nan)[matches(data.indices, indices)]
