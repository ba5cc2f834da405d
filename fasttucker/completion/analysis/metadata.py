"""What a fitted model remembers of its data's layout, for cells and entries that come later."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.runs import SPARSE_RATIO
from fasttucker.completion.analysis.series import is_dense, other_modes, steps_along
from fasttucker.completion.analysis.structure import Structure
from fasttucker.data.observations import Observations

_MAX_DONORS = 2000
_MIX = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Metadata:
    """Attributes:
    span: The first and last step of time that has an entry.
    records: The mode in which new data brings new rows.
    reach: How many steps around a gap bear on it.
    ordered: The modes in which a row resembles its neighbours.
    periods: The cycles of time.
    donor_modes: For each mode whose rows can stand in for each other, whether they are in one unit.
    features: Side information, by mode.
    digest: Of the entries, to know them again.
    fitted_entries: How many there were at the last fit, or 0 if new data has outdated it.
    """

    span: tuple[int, int]
    records: int
    reach: int
    ordered: tuple[int, ...]
    periods: tuple[int, ...]
    donor_modes: dict[int, bool]
    features: dict[int, np.ndarray]
    digest: int | None
    fitted_entries: int

    @classmethod
    def of(
        cls, data: Observations, structure: Structure, features: dict[int, np.ndarray], lag: int
    ) -> "Metadata":
        axis = structure.axis
        steps = steps_along(data.indices, data.shape, axis) if axis else np.zeros(1, int)
        donor_modes = {
            mode: mode in structure.alike
            for mode in other_modes(data.order, axis)
            if is_dense(math.prod(data.shape), len(data))
            and (mode in features or mode not in (*structure.ordered, structure.records))
        }
        span = int(steps.min()), int(steps.max())
        reach = 8 + max(lag, 24, *structure.periods, *(2 * x for x in structure.periods[:1]))
        layout = span, structure.records, reach, structure.ordered, structure.periods
        return cls(*layout, donor_modes, features, digest_of(data), len(data))

    def sparse_rows(
        self, row_counts: tuple[np.ndarray, ...]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray | None]]:
        """For each mode that has rows with too few entries: its number, a mask of them, the rows
        that lend to them, and its features."""
        for mode, alike in self.donor_modes.items():
            counts = row_counts[mode]
            limit = np.median(counts[counts > 0]) // SPARSE_RATIO if counts.any() else 0
            sparse = counts <= limit * alike
            donors = np.flatnonzero(counts > limit)
            if sparse.any() and 2 <= len(donors) <= _MAX_DONORS:
                yield mode, sparse, donors, self.features.get(mode)


def digest_of(data: Observations) -> int:
    """A number that the same entries give in any order."""
    total = 0
    for start in range(0, len(data), 1 << 18):
        part = slice(start, start + (1 << 18))
        keys = data.values[part].astype(np.float64).view(np.uint64)
        for rows in data.indices[part].T:
            keys = (keys + rows.astype(np.uint64)) * _MIX
            keys ^= keys >> np.uint64(29)
        total += int(keys.sum())
    return total % 2**52
