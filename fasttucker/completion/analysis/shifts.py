"""Jumps in the level of single series."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.series import Axis, other_modes, steps_along


@dataclass(frozen=True)
class Shifts:
    """From each of the `cells` on, its series lies higher by one of the `sizes`."""

    cells: np.ndarray
    sizes: np.ndarray

    def __post_init__(self) -> None:
        if self.cells.shape[:-1] != self.sizes.shape:
            raise ValueError("the level shifts' places do not match their sizes")

    @classmethod
    def none(cls, order: int) -> "Shifts":
        return cls(np.zeros((0, order), np.int32), np.zeros(0))

    def __len__(self) -> int:
        return len(self.sizes)

    def at(self, indices: np.ndarray, shape: Sequence[int], axis: Axis) -> np.ndarray:
        total, others = np.zeros(len(indices)), other_modes(len(shape), axis)
        for cell, size in zip(self.cells, self.sizes, strict=True):
            is_later = steps_along(indices, shape, axis) >= steps_along(cell[None], shape, axis)
            total[is_later & (indices[:, others] == cell[others]).all(axis=1)] += size
        return total

    def and_also(self, others: "Shifts") -> "Shifts":
        return Shifts(np.vstack([self.cells, others.cells]), np.append(self.sizes, others.sizes))
