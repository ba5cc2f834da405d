"""Drawing plausible values for missing cells, together.

Each cell's value comes from its own calibrated distribution, at a level that normal noise picks.
The noise is correlated as the held-out errors were, and part of it is the model's own doubt.
"""

import numpy as np
import scipy

from fasttucker.completion.analysis.gaps import ALONE, Queries
from fasttucker.completion.constraints import sorted_within_gaps
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.validation.dependence import gap_widths

# The share of the noise that the posterior's draws give. They are few, so more would make
# unrelated gaps move together.
_MODEL_SHARE = 0.1


def draw(predictor: Predictor, cells: np.ndarray, count: int, seed: int) -> np.ndarray:
    """(count, n) values for the cells."""
    if predictor.dependence is None:
        raise ValueError(
            "this model comes from a version 1 file, which lacks what sampling needs; "
            "it needs refitting"
        )
    if not len(cells):
        return np.zeros((count, 0))
    rng, within = np.random.default_rng(seed), predictor.within(cells)
    queries, ahead = Queries(within, predictor.known, predictor.gaps), (cells - within).max(axis=1)
    alone, widths = (queries.kinds & ALONE > 0) | (ahead > 0), gap_widths(queries) + 2 * ahead
    noise = predictor.dependence.noise(cells, predictor.shape, alone, widths, count, rng)
    for component in predictor.blends[0].components.values():
        if draws := getattr(getattr(component, "base", None), "draws", None):
            doubts = draws(within)
            sizes = np.linalg.norm(doubts, axis=1)
            shared = rng.standard_normal((count, doubts.shape[1])) @ doubts.T / (sizes + 1e-300)
            share = _MODEL_SHARE * (sizes > 0)
            noise = np.sqrt(1 - share) * noise + np.sqrt(share) * shared
    values = predictor.estimate(cells, 2 * scipy.special.ndtr(noise) - 1, ahead=True)[1]
    if predictor.known and len(at := predictor.meanings.of_kind(cells, "cumulative")):
        values[:, at] = sorted_within_gaps(
            predictor.known, predictor.gaps.axis, cells[at], values[:, at]
        )
    return np.array([predictor.meanings.allowed(cells, copy) for copy in values])
