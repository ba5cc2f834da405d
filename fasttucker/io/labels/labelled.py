"""Observations that know their labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fasttucker.data.observations import Observations
from fasttucker.io.labels.axes import Axis, time_rank

_CHUNK = 1 << 20


class Labelled(Observations):
    """What `read` returns. Its parts, from `split` or `take`, keep the labels.

    Attributes:
        axes: The labels of each mode.
        value: The name of the values.
        variable_mode: The mode whose rows are different quantities, if one is known to be.
        notes: What the reader did that the user should know of.
    """

    def __init__(
        self,
        indices: Any,
        values: Any,
        axes: Sequence[Axis],
        value: str = "value",
        variable_mode: int | None = None,
        notes: Sequence[str] = (),
        assume_unique: bool = False,
    ) -> None:
        super().__init__(indices, values, [len(axis) for axis in axes], assume_unique)
        self.axes = tuple(axes)
        self.value = value
        self.variable_mode = variable_mode
        self.notes = list(notes)

    @classmethod
    def of(cls, data: Observations, axes: Sequence[Axis] | None = None) -> "Labelled":
        """`data` itself if it has labels, or else with `axes`, which by default just count."""
        if isinstance(data, Labelled):
            return data
        axes = axes or [Axis.counting(mode, size) for mode, size in enumerate(data.shape)]
        labelled = cls(data.indices, data.values, axes, assume_unique=True)
        labelled.duplicates = data.duplicates
        return labelled

    @property
    def time_modes(self) -> list[int]:
        """The modes that are time, from coarse to fine."""
        modes = [mode for mode, axis in enumerate(self.axes) if axis.time]
        return sorted(modes, key=lambda mode: time_rank(self.axes[mode].name) or 0)

    def take(self, entries: np.ndarray | slice) -> "Labelled":
        indices, values = self.indices[entries], self.values[entries]
        return Labelled(indices, values, self.axes, self.value, self.variable_mode, (), True)

    def summary(self) -> dict[str, Any]:
        """What was read, ready for JSON."""
        modes = [
            {
                "name": axis.name,
                "kind": axis.kind,
                "time": axis.time,
                "size": len(axis),
                "empty_rows": len(axis) - _count_distinct(self.indices[:, mode], len(axis)),
            }
            for mode, axis in enumerate(self.axes)
        ]
        return {
            "shape": list(self.shape),
            "modes": modes,
            "value": self.value,
            "entries": len(self),
            "density": len(self) / float(np.prod(self.shape, dtype=np.float64)),
            "duplicates": self.duplicates,
            "notes": self.notes,
        }


def _count_distinct(rows: np.ndarray, size: int) -> int:
    if size > 8 * len(rows):
        return len(np.unique(rows))
    seen = np.zeros(size, bool)
    for start in range(0, len(rows), _CHUNK):  # Indexing copies its indices.
        seen[rows[start : start + _CHUNK]] = True
    return int(seen.sum())
