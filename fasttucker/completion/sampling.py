"""Drawing plausible values for missing cells, together.

Each cell's value comes from its own calibrated distribution, at a level that normal noise picks.
The noise is correlated as the held-out errors were.
"""

import numpy as np
import scipy

from fasttucker.completion.analysis.gaps import ALONE, Queries
from fasttucker.completion.constraints import sorted_within_gaps
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.validation.dependence import gap_widths


def draw(predictor: Predictor, cells: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(count, n) values for the cells."""
    if predictor.dependence is None:
        raise ValueError(
            "this model comes from a version 1 file, which lacks what sampling needs; "
            "it needs refitting"
        )
    rng = np.random.default_rng(seed)
    within = predictor.within(cells)
    queries = Queries(within, predictor.known, predictor.gaps)
    ahead = (cells - within).max(axis=1)
    alone = (queries.kinds & ALONE > 0) | (ahead > 0)
    widths = gap_widths(queries) + 2 * ahead
    noise = predictor.dependence.noise(cells, predictor.shape, alone, widths, count, rng)
    values = predictor.estimate(cells, 2 * scipy.special.ndtr(noise) - 1, ahead=True)[1]
    if predictor.known and len(at := predictor.types.of_kind(cells, "cumulative")):
        values[:, at] = sorted_within_gaps(
            predictor.known, predictor.gaps.axis, cells[at], values[:, at]
        )
    return np.array([predictor.types.allowed(cells, copy) for copy in values])
