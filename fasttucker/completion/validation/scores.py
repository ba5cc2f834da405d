"""The distribution of some held-out errors, as the ends of intervals of every level."""

from dataclasses import dataclass

import numpy as np
import scipy

MIDDLE = np.array([[-1e-9], [1e-9]])  # The levels on either side of the median.
_KEPT = 999
# With this many independent errors, the two sides are told apart as much as they are pooled.
_SIDE_EVIDENCE = 60


def independent(runs: np.ndarray) -> float:
    """How many independent errors these are worth, if those of one run move together."""
    sizes = np.unique(runs, return_counts=True)[1].astype(np.float64)
    return float(sizes.sum() ** 2 / (sizes**2).sum()) if len(sizes) else 0.0


@dataclass(frozen=True)
class Scores:
    """An interval of level k / (n + 1) reaches `below[k − 1]` down and `above[k − 1]` up."""

    below: np.ndarray
    above: np.ndarray

    @classmethod
    def of(cls, errors: np.ndarray, runs: np.ndarray, weights: np.ndarray | float = 1) -> "Scores":
        count = independent(runs)
        kept = min(len(errors), _KEPT)
        own = count / (count + _SIDE_EVIDENCE)
        upper = np.linspace(0.5, 1, kept + 2)[1:-1]
        weights = np.outer([1 + own, 1 - own], weights * np.ones(len(errors))).ravel()
        low, high = np.quantile(
            np.append(errors, -errors), [1 - upper, upper], weights=weights, method="inverted_cdf"
        )
        # Few independent errors leave their own size in doubt, as in Student's t. Whole runs differ
        # more than normal errors would, so each counts for a little less than one.
        doubt = scipy.special.stdtrit(max(0.8 * count, 3), upper) / scipy.special.ndtri(upper)
        return cls(-low * doubt, high * doubt)

    def at(self, levels: np.ndarray) -> np.ndarray:
        """The upper end for a positive level, and the lower end for a negative one."""
        count = len(self.above)
        ranks = np.ceil((count + 1) * np.abs(levels)).astype(np.intp).clip(1, count) - 1
        return np.where(levels < 0, -self.below[ranks], self.above[ranks])
