"""Observations that know their labels."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.data.observations import Observations
from fasttucker.io.labels.axes import Axis
from fasttucker.io.schema import Schema
from fasttucker.io.text import find_column, listing, time_rank


class Labelled(Observations):
    """What `read` returns. Its parts, from `split` or `take`, keep the labels.

    Attributes:
        axes: The labels of each mode.
        schema: The name of the values, and what their codes stand for.
        variable_mode: The mode whose rows are different quantities, if one is known to be.
        notes: What the reader did that the user should know of.
        features: For some modes, a row of numbers that describes each of the mode's rows.
    """

    def __init__(
        self,
        indices: Any,
        values: Any,
        axes: Sequence[Axis],
        schema: Schema,
        variable_mode: int | None = None,
        assume_unique: bool = True,
    ) -> None:
        super().__init__(indices, values, list(map(len, axes)), assume_unique)
        self.axes = tuple(axes)
        self.schema = schema
        self.variable_mode = variable_mode
        self.notes: list[str] = []
        self.features: dict[int, np.ndarray] = {}

    @classmethod
    def of(cls, data: Observations) -> "Labelled":
        """`data` itself if it has labels, or else with axes that just count."""
        if isinstance(data, Labelled):
            return data
        axes = [Axis.counting(f"mode{mode}", size) for mode, size in enumerate(data.shape)]
        labelled = cls(data.indices, data.values, axes, Schema())
        labelled.duplicates = data.duplicates
        return labelled

    @property
    def value(self) -> str:
        return self.schema.value

    @property
    def is_laid_out(self) -> bool:
        """Whether rows that count are the places of an array or table, and not coordinates."""
        return bool(self.schema.container) or self.schema.others is not None

    @property
    def kinds(self) -> dict[int, str]:
        """The rows of the variable mode, or 0 without one, whose values are codes of categories."""
        names = [self.value] if self.variable_mode is None else self.axes[self.variable_mode].labels
        return {row: "category" for row, name in enumerate(names) if name in self.schema.categories}

    @property
    def time_modes(self) -> list[int]:
        return time_modes(self.axes)

    @property
    def series_modes(self) -> list[int]:
        """The modes that tell one series from another. Without time, each column is one."""
        timed = self.time_modes
        return [m for m, a in enumerate(self.axes) if not a.time and (timed or a.of_columns)]

    def take(self, entries: np.ndarray | slice) -> "Labelled":
        part = copy.copy(self)
        part.keep(entries)
        part.notes = list(self.notes)
        return part

    def keep(self, entries: Any) -> None:
        """Drop all but these entries."""
        self.indices = self.indices[entries]
        self.values = self.values[entries]

    def summary(self) -> dict[str, Any]:
        """What was read, ready for JSON."""
        modes = [
            {
                "name": axis.name,
                "kind": axis.kind,
                "time": axis.time,
                "size": len(axis),
                "empty_rows": len(axis) - len(pd.unique(rows)),
            }
            for axis, rows in zip(self.axes, self.indices.T, strict=True)
        ]
        return {
            "shape": list(self.shape),
            "modes": modes,
            "value": self.value,
            "entries": len(self),
            "density": len(self) / math.prod(self.shape),
            "duplicates": self.duplicates,
            "notes": list(map(str, self.notes)),
        }


def time_modes(axes: Sequence[Axis]) -> list[int]:
    """The modes that are time, from coarse to fine."""
    modes = [mode for mode, axis in enumerate(axes) if axis.time]
    return sorted(modes, key=lambda m: time_rank(axes[m].name))


def find_mode(axes: Sequence[Axis], mode: Any) -> int:
    """The mode of that name or number. The command line gives numbers as text."""
    names = [axis.name for axis in axes]
    if isinstance(mode, str) and (found := find_column(mode, names)):
        return names.index(found)
    if str(mode).removeprefix("-").isdecimal() and -len(axes) <= int(mode) < len(axes):
        return int(mode) % len(axes)
    raise ValueError(f"there is no mode {mode!r}; the modes are {listing(names)}")


def matching_modes(axes: Sequence[Axis], own: Sequence[Axis]) -> tuple[int, ...]:
    """Which of `own` is each of `axes`: by name if all agree, or else time to time and by place."""
    if len(own) != len(axes):
        raise ValueError(f"the model has {len(axes)} modes, but the data has {len(own)}")
    places = {axis.name: mode for mode, axis in enumerate(own)}
    if sorted(places) == sorted(axis.name for axis in axes):
        return tuple(places[axis.name] for axis in axes)
    modes = list(range(len(own)))
    fitted, new = ([m for m in modes if side[m].kind == "date"] for side in (axes, own))
    if len(fitted) == len(new) == 1:
        modes.insert(fitted[0], modes.pop(new[0]))
    return tuple(modes)
