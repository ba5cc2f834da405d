"""Finding the lags, such as a day and a week, at which an ordered mode repeats itself."""

import numpy as np
from scipy import fft

_MAX_LAGS, _LONGEST = 4, 2000
# The share of the innovations' variance that a further lag must explain.
_MIN_SHARE = 0.015


def choose_lags(rows: np.ndarray) -> tuple[int, ...]:
    """Greedy Yule–Walker selection over a factor's columns, starting from lag 1."""
    count = len(rows)
    candidates = np.arange(2, min(count // 3, _LONGEST) + 1)
    spectrum = np.abs(fft.rfft(rows.astype(np.float64) - rows.mean(axis=0), 2 * count, axis=0)) ** 2
    covariance = fft.irfft(spectrum, axis=0)[:count].T + 1e-30
    correlation = covariance / (covariance[:, :1] * (1 + 1e-6))
    correlation[:, 0] = 1
    lags = np.array([1])
    while len(lags) < _MAX_LAGS and len(candidates):
        inverse = np.linalg.inv(correlation[:, np.abs(lags[:, None] - lags)])
        target, links = correlation[:, lags], correlation[:, np.abs(candidates[:, None] - lags)]
        fitted = np.einsum("rab,rb->ra", inverse, target)
        partial = correlation[:, candidates] - np.einsum("rca,ra->rc", links, fitted)
        novelty = 1 - np.einsum("rca,rab,rcb->rc", links, inverse, links)
        unexplained = 1 - (fitted * target).sum(axis=1, keepdims=True)
        shares = (partial**2 / (novelty * unexplained)).mean(axis=0)
        if shares.max() < _MIN_SHARE + 3 / count:
            break
        lags = np.append(lags, candidates[shares.argmax()])
        candidates = np.delete(candidates, shares.argmax())
    return tuple(sorted(lags.tolist()))
