"""Repeating a sweep of alternating least squares until the error settles."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

POOR = 0.5  # A fit that leaves this share of the variance may have found nothing.


class Stopping(NamedTuple):
    tol: float
    max_sweeps: int

    def at_most(self, tol: float, max_sweeps: int) -> "Stopping":
        """For a first stage, which need not settle as far."""
        return Stopping(max(self.tol, tol), min(self.max_sweeps, max_sweeps))

    def loosened(self) -> "Stopping":
        """For sweeps that converge fast, so that about their last gain is all that is left."""
        return Stopping(10 * self.tol, self.max_sweeps)


class Solution(NamedTuple):
    state: np.ndarray
    loss: float  # The squared error, as a share of the values' squared norm.


# Improves a state, which it may overwrite.
Sweep = Callable[[np.ndarray], Solution]


def converge(sweep: Sweep, start: np.ndarray, stopping: Stopping, resolution: float) -> Solution:
    """ALS with Nesterov's momentum and restarts (Mitchell, Ye and De Sterck, 2020).

    It ends when a sweep without momentum gains less than `tol` of the loss, or than `resolution`,
    which is the loss's rounding error.
    """
    best = sweep(start.copy())
    previous = best.state
    streak = 0
    for _ in range(stopping.max_sweeps - 1):
        if best.loss <= resolution:
            break
        found = sweep(best.state + streak / (streak + 3) * (best.state - previous))
        gain = best.loss - found.loss
        if gain > 0:
            previous = best.state
            best = found
        if gain > stopping.tol * best.loss + resolution:
            streak += 1
        elif streak:
            streak = 0
        else:
            break
    return best
