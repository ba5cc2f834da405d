"""New entries beside the fitted ones: which are news, which to trust, and whose record they are."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fasttucker.completion.analysis.interventions import Interventions
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.series import Axis, Positions, axis_length
from fasttucker.completion.new_data import RowMap
from fasttucker.completion.predictor import Predictor
from fasttucker.data.groups import flat_keys
from fasttucker.data.observations import Observations


@dataclass(frozen=True)
class Batch:
    """A change to a `fitted` model's entries. All coordinates are on the axes as they have grown.

    Attributes:
        data: The entries to set.
        axis: Time, and `records` the mode in which new data brings new rows.
        moved: For each mode whose fitted rows do not all stay, the grown row of each.
        fitted_rows: For each mode, the fitted row of each grown row, or −1.
        removed: The cells whose fitted entries no longer hold.
        positions: Of the uneven modes that have grown.
        features: Side information for the grown modes.
        is_unrelated: Whether it is another record, to which the fitted entries do not belong.
    """

    fitted: Predictor
    data: Observations
    axis: Axis
    records: int
    moved: dict[int, np.ndarray]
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
        cls, fitted: Predictor, data: Observations, places: Sequence[np.ndarray | None] = ()
    ) -> "Batch":
        moved = {mode: x for mode, x in enumerate(places) if x is not None}
        rows = tuple(np.full(size, -1) for size in data.shape)
        for mode, size in enumerate(fitted.shape):
            rows[mode][moved.get(mode, slice(size))] = np.arange(size)
        shifts, outliers = (
            replace(x, cells=move(x.cells, moved)) for x in (fitted.shifts, fitted.outliers)
        )
        layout = (
            fitted.gaps.axis,
            fitted.metadata.records,
            moved,
            rows,
            RowMap(rows).types(fitted.types),
        )
        return cls(fitted, data, *layout, data.indices[:0], shifts, outliers)

    @classmethod
    def empty(cls, fitted: Predictor, shape: tuple[int, ...]) -> "Batch":
        return cls.of(fitted, Observations(np.zeros((0, len(shape)), np.int32), [], shape))

    @property
    def rows(self) -> range:
        """From the first record that it changes to the last."""
        rows = np.vstack([self.data.indices, self.removed])[:, self.records]
        return range(rows.min(), rows.max() + 1) if len(rows) else range(0)

    @property
    def all_rows(self) -> range:
        return range(self.data.shape[self.records])

    @property
    def steps(self) -> int:
        """Of time, in its `rows`."""
        return len(self.rows) * self.steps_per_record

    @property
    def steps_per_record(self) -> int:
        return axis_length(self.data.shape, self.axis[1:])

    def grows_only(self, *modes: int) -> bool:
        """Whether the fitted rows all stay, and no other mode has new ones."""
        grown = np.not_equal(self.data.shape, self.fitted.shape)
        return not (self.moved or np.delete(grown, modes).any())

    def records_in(self, steps: int) -> int:
        return -(-steps // self.steps_per_record)

    def entries(self, indices: np.ndarray, values: np.ndarray) -> Observations:
        return Observations(indices, values, self.data.shape, assume_unique=True)

    def shift_at(self, cells: np.ndarray) -> np.ndarray:
        return self.shifts.total(cells, self.data.shape, self.axis)

    def old(self, rows: range) -> Observations:
        """The fitted entries that still hold in these records, without their level shifts."""
        if self.is_unrelated or not (known := self.fitted.known):
            return self.data.take(slice(0))
        ends = [rows.start, rows.stop]
        if self.records in self.moved:
            ends = np.searchsorted(self.moved[self.records], ends).tolist()
        old = known.data.take(known.in_rows(self.records, *ends))
        old = self.entries(move(old.indices, self.moved), old.values)
        return old.take(matches(self.removed, old.indices) < 0)

    def readings(self, rows: range) -> Observations:
        """All that was fitted in these records, as it was read."""
        old = self.old(rows)
        own = self.outliers.cells[:, self.records]
        aside = self.outliers.take((rows.start <= own) & (own < rows.stop))
        values = np.append(old.values + self.shift_at(old.indices), aside.values)
        return self.entries(np.vstack([old.indices, aside.cells]), values)

    def is_other_record(self) -> bool:
        """Whether most of the entries contradict the fitted ones at the same coordinates. A model
        that kept none goes by its intervals."""
        data = self.data.take(slice(None, None, 1 + len(self.data) // 1000))
        if self.fitted.known:
            old = values_at(self.readings(self.rows), data.indices)
            # One value may be stored in two precisions, and any two dry days agree.
            agrees = np.isclose(old, data.values, 1e-6, 0)
            return (~agrees & ~np.isnan(old)).sum() > np.count_nonzero(old[agrees])
        data = data.take(np.less(data.indices, self.fitted.shape).all(axis=1))
        _, low, high = self.fitted.answer(data.indices, 0.9)
        return 3 * (data.values.clip(low, high) != data.values).sum() > len(data)


def move(indices: np.ndarray, moved: dict[int, np.ndarray]) -> np.ndarray:
    """Fitted coordinates on the grown axes."""
    indices = indices.copy()
    for mode, rows in moved.items():
        indices[:, mode] = rows[indices[:, mode]]
    return indices


def matches(cells: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The place of each coordinate among the cells, or −1."""
    if not len(cells):
        return np.full(len(indices), -1)
    both = np.vstack([cells, indices])
    _, firsts, same = np.unique(flat_keys(both, (both.max(axis=0) + 1).tolist()), True, True)
    return np.where(firsts < len(cells), firsts, -1)[same[len(cells) :]]


def values_at(data: Observations, indices: np.ndarray) -> np.ndarray:
    """NaN where there is no entry."""
    return np.append(data.values, np.nan)[matches(data.indices, indices)]
