"""The past forecasts that a rule is learnt from."""

from typing import NamedTuple

import numpy as np

from fasttucker.completion.forecasting.history import History
from fasttucker.completion.forecasting.rule import STRETCHES

_MOST, _LEAST = 24_000, 8
# The latest trial counts this many times as much as the first, whose profiles are still rough.
_RECENCY = 4


class Trials(NamedTuple):
    """`weights` undo the odds with which the series were drawn."""

    origins: np.ndarray
    series: np.ndarray
    horizons: np.ndarray
    stretches: np.ndarray
    weights: np.ndarray


class Targets:
    """A sample of the settled entries, in which the series with large errors have better odds."""

    def __init__(self, history: History) -> None:
        seen = np.isfinite(history.window.values[: history.window.settled])
        self._first = min(max((0, *history.periods)[-1], 8), len(seen) // 4)
        self._starts, self._is_busy = seen.argmax(axis=0), seen.any(axis=1)
        recency = np.linspace(1, _RECENCY, len(seen), dtype=np.float32)
        odds = (1 + history.importance / history.importance.mean()).astype(np.float32)
        seen[: self._first] = False
        chances = seen * odds
        chances *= recency[:, None]
        is_sampled = np.count_nonzero(seen) > _MOST
        chances *= _MOST / chances.sum(dtype=np.float64) if is_sampled else 1
        drawn = np.random.default_rng(0).random(seen.shape, np.float32) < chances
        self._steps, self._series = np.nonzero(drawn)
        self._weights = recency[self._steps] / np.minimum(chances[drawn], 1).astype(np.float64)

    def trials(self, shortest: int, longest: int) -> Trials | None:
        """With horizons between these, or None if the record is too short for them."""
        horizons = np.random.default_rng(longest).integers(shortest, longest + 1, len(self._steps))
        origins = self._steps - horizons
        at = np.flatnonzero(origins >= np.maximum(self._starts[self._series], self._first))
        # The record ends at a step that has some entry, so the trials start from such steps too.
        at = at[self._is_busy[origins[at]]]
        if len(at) < _LEAST:
            return None
        steps = self._steps[at] - self._steps[at[0]]
        stretches = steps * STRETCHES // (steps[-1] + 1)
        return Trials(origins[at], self._series[at], horizons[at], stretches, self._weights[at])
