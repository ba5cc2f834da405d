"""The fitted predictor: a weighted sum of members and linear interpolation, within bounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fasttucker.completion.holdout import GapPattern
from fasttucker.completion.members import Forecast, Member
from fasttucker.completion.series import Axis, Known
from fasttucker.completion.transforms import torch_operand
from fasttucker.completion.variables import Variables


@dataclass(frozen=True)
class Ensemble:
    """`weights[long, variable]` has one weight for each member and a last for interpolation.

    Beyond the ends of a series along `axis`, a member that follows trends stands in for
    interpolation. `known` is None when no prediction looks at the observed entries.
    """

    members: tuple[Member, ...]
    weights: np.ndarray
    variables: Variables
    low: np.ndarray
    high: np.ndarray
    known: Known | None
    pattern: GapPattern
    axis: Axis

    @cached_property
    def _forecasts(self) -> list[Forecast]:
        return [member.forecast(self.known) for member in self.members]

    @cached_property
    def _is_within_bounds(self) -> bool:
        """Whether a lone model's transform already keeps to the bounds, which saves a pass."""
        member, *others = self.members
        if others or self.known is not None or np.isfinite(self.high).any():
            return False
        return bool(self.low.max() <= 0 <= member.transform.low.min())

    def kinds(self, queries: np.ndarray) -> np.ndarray:
        """1 for a query in a long gap, else 0."""
        if self.known is None:
            return np.zeros(len(queries), np.int8)
        return self.pattern.is_long(self.known, queries).astype(np.int8)

    def predict(self, queries: np.ndarray) -> np.ndarray:
        kinds = self.kinds(queries)
        columns = [forecast(queries, kinds) for forecast in self._forecasts]
        if self._is_within_bounds:
            return columns[0]
        if self.known is not None and self.weights[..., -1].any():
            lines = self.known.interpolate(self.axis, queries)
            columns.append(with_stand_in(lines, columns[stand_in_among(self.members)]))
        return self.combine(queries, kinds, columns)

    def combine(
        self, queries: np.ndarray, kinds: np.ndarray, columns: list[np.ndarray]
    ) -> np.ndarray:
        if len(columns) == 1:
            return self.bounded(queries, columns[0])
        weights = self.weights[kinds, self.variables.of(queries)]
        return self.bounded(queries, sum(weights[:, place] * x for place, x in enumerate(columns)))  # type: ignore[arg-type]

    def bounded(self, queries: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Clip the values in place."""
        ends = (torch_operand(self.variables.spread(end, queries)) for end in (self.low, self.high))
        return torch.from_numpy(values).clamp_(*ends).numpy()


def stand_in_among(members: Sequence[Member]) -> int:
    return next((at for at, member in enumerate(members) if member.name == "local"), 0)


def with_stand_in(interpolated: np.ndarray, stand_in: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(interpolated), stand_in, interpolated)
