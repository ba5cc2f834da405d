"""Gaussian priors on the rows that are being fitted, learnt from the other rows of their mode.

`cost` is twice each row's share of the negative log density, `pull` is half the gradient of its
sum, and `step` solves (gram + the prior's precision) x = pull.
"""

import numpy as np
import scipy


def _covariance(peers: np.ndarray) -> np.ndarray:
    """With one row's worth of spread in every direction, since there may be few rows."""
    centred = peers - peers.mean(0)
    spread = np.mean(centred**2) or np.mean(peers**2) or 1.0
    return (centred.T @ centred + spread * np.eye(peers.shape[1])) / len(peers)


class Independent:
    """Each row varies about its own centre as the `peers` do about their mean."""

    is_joint = False

    def __init__(self, centres: np.ndarray, peers: np.ndarray) -> None:
        self._centres = centres
        self.covariance = _covariance(peers)
        self.precision = np.linalg.inv(self.covariance)

    def cost(self, rows: np.ndarray) -> np.ndarray:
        return (self.pull(rows) * (rows - self._centres)).sum(1)

    def pull(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self._centres) @ self.precision

    def step(self, gram: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, float]:
        """Also the number of directions, over all rows, that the entries decide."""
        inverse = np.linalg.inv(gram + self.precision)
        return (inverse @ pull[:, :, None])[:, :, 0], float((inverse * gram).sum())


class Chain:
    """Each row follows the one before it, by the linear rule that fits `pairs` of neighbours.

    The rising `numbers` are the rows' places in a mode of `size` rows. `before` and `after` hold
    their neighbours' present values, which count where a neighbour is not being fitted too.
    """

    is_joint = True

    def __init__(
        self,
        numbers: np.ndarray,
        size: int,
        before: np.ndarray,
        after: np.ndarray,
        pairs: np.ndarray,
    ) -> None:
        width = before.shape[1]
        joint = _covariance(pairs)
        self._mean = pairs[:, :width].mean(0)
        self.covariance = joint[:width, :width]
        self._rule = np.linalg.solve(self.covariance, joint[:width, width:])
        surprise = joint[width:, width:] - joint[width:, :width] @ self._rule
        # The rule was fitted to these pairs, so it errs more on others.
        surprise *= (len(pairs) + width) / max(len(pairs) - width, 1)
        self._precision = np.linalg.inv(surprise)
        self._first = np.linalg.inv(self.covariance)
        self._before = before - self._mean
        self._after = after - self._mean
        self._is_first = numbers[0] == 0
        self._has_next = numbers < size - 1
        self._linked = np.append(np.diff(numbers) == 1, False)  # To the next row being fitted.

    def _terms(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """The surprise at each row and at the next, and those times their precisions."""
        own = rows - self._mean
        before = self._before.copy()
        after = self._after.copy()
        before[np.roll(self._linked, 1)] = own[self._linked]
        after[self._linked] = own[np.roll(self._linked, 1)]
        here = own - before @ self._rule
        ahead = (after - own @ self._rule) * self._has_next[:, None]
        weighted = here @ self._precision
        if self._is_first:
            here[0] = own[0]
            weighted[0] = own[0] @ self._first
        return here, ahead, weighted, ahead @ self._precision

    def cost(self, rows: np.ndarray) -> np.ndarray:
        here, ahead, weighted, weighted_ahead = self._terms(rows)
        return (here * weighted).sum(1) + (ahead * weighted_ahead).sum(1) * ~self._linked

    def pull(self, rows: np.ndarray) -> np.ndarray:
        _, _, weighted, weighted_ahead = self._terms(rows)
        return weighted - weighted_ahead @ self._rule.T

    def step(self, gram: np.ndarray, pull: np.ndarray) -> tuple[np.ndarray, float]:
        count, width = pull.shape
        coupling = self._precision @ self._rule.T
        # Each row's block, above its coupling to the next row, above padding.
        strips = np.zeros((count, 3 * width, width))
        blocks = strips[:, :width]
        blocks += gram + self._precision
        blocks[self._has_next] += self._rule @ coupling
        blocks[0] += (self._first - self._precision) * self._is_first
        strips[self._linked, width : 2 * width] = -coupling
        columns = np.arange(width)
        depth = min(2, count) * width
        bands = strips[:, np.arange(depth)[:, None] + columns, columns].swapaxes(0, 1)
        step = scipy.linalg.solveh_banded(
            bands.reshape(depth, -1), pull.ravel(), lower=True, check_finite=False
        )
        spaced = slice(None, None, -(-count // 16))  # An estimate will do.
        decided = np.trace(np.linalg.solve(blocks[spaced], gram[spaced]), axis1=1, axis2=2)
        return step.reshape(count, width), float(decided.mean() * count)
