"""Finding the lags, such as a day and a week, at which an ordered mode repeats itself."""

import numpy as np
import scipy

from fasttucker.completion.analysis.series import Axis, SeriesIndex, ranges
from fasttucker.completion.analysis.variables import ranks_of

_MAX_LAGS, _LONGEST = 4, 2000
_MAX_CELLS = 1 << 19
# The share of the remaining variance that a further lag must explain.
_MIN_SHARE = 0.01
_STRONG = 0.5
# Below this many rows, a second coefficient for each component is mostly noise.
_MIN_ROWS_FOR_SLOPE = 20


def choose_lags(known: SeriesIndex, mode: int) -> tuple[int, ...]:
    """Lags 1 and 2, and the seasons that help to predict the series, by Yule-Walker."""
    size = known.data.shape[mode]
    if size < _MIN_ROWS_FOR_SLOPE:
        return (1,)
    correlation, pairs = _autocorrelation(known, mode)
    lags, candidates = np.array([1, 2]), np.arange(3, min(size // 3, _LONGEST) + 1)
    # Only peaks are seasons. A lag beside one would win by standing in for the lags near zero.
    peaks = np.maximum(correlation[candidates - 1], correlation[candidates + 1])
    candidates = candidates[correlation[candidates] >= peaks]
    while len(lags) < _MAX_LAGS and len(candidates):
        inverse = np.linalg.pinv(correlation[np.abs(lags[:, None] - lags)])
        links, fitted = correlation[np.abs(candidates[:, None] - lags)], inverse @ correlation[lags]
        partial = correlation[candidates] - links @ fitted
        novelty = (1 - np.einsum("ca,ab,cb->c", links, inverse, links)).clip(0.05)
        unexplained = max(1 - fitted @ correlation[lags], 0.05)
        # Three standard errors of a correlation are put down to chance.
        shares = (partial.clip(0) ** 2 - 9 / (pairs[candidates] + 1)) / (novelty * unexplained)
        if shares.max() < _MIN_SHARE:
            break
        # The first rows cannot use a long lag.
        heights = np.where(shares >= _MIN_SHARE, correlation[candidates].clip(1e-9), 0)
        heights *= (1 - candidates / size) ** 2
        # First the shortest strong season, such as a day, and then the strongest, such as a week.
        chosen = np.argmax(heights >= (_STRONG if len(lags) == 2 else 1) * heights.max())
        lags, candidates = np.append(lags, candidates[chosen]), np.delete(candidates, chosen)
    return tuple(sorted(lags.tolist()))


def ranked_series(known: SeriesIndex, axis: Axis, steps: int, cells: int) -> np.ndarray:
    """(2, series, steps): the ranks within the longest series, from the first step with any entry
    and with zeros in the gaps, and ones where there are entries."""
    series = known.along(axis)
    first, last = series.busy[0][[0, -1]]
    size = min(last - first + 1, steps)
    chosen = np.argsort(-series.lengths, kind="stable")[: max(1, cells // size)]
    at = ranges(series.starts[chosen], series.lengths[chosen])
    number = np.repeat(np.arange(len(chosen)), series.lengths[chosen])
    at, number = (x[series.steps[at] - first < size] for x in (at, number))
    ranks = ranks_of(known.data.values[series.order[at]])
    ranks -= (np.bincount(number, ranks) / np.bincount(number).clip(1))[number]
    ranks /= np.sqrt(np.bincount(number, ranks**2) / np.bincount(number).clip(1))[number] + 1e-9
    dense, places = np.zeros((2, len(chosen), size), np.float32), (number, series.steps[at] - first)
    dense[0][places], dense[1][places] = ranks, 1
    return dense


def _autocorrelation(known: SeriesIndex, mode: int) -> tuple[np.ndarray, np.ndarray]:
    """Of the longest series, and the number of pairs behind each lag."""
    size = known.data.shape[mode]
    dense = ranked_series(known, (mode,), size, _MAX_CELLS)
    length = scipy.fft.next_fast_len(2 * size, real=True)
    power = (np.abs(scipy.fft.rfft(dense, length)) ** 2).sum(axis=1, dtype=np.float64)
    products, pairs = scipy.fft.irfft(power, length)[:, :size]
    pairs = pairs.clip(0)
    # Treating a tenth of the variance as noise keeps the estimate near a valid correlation.
    correlation = 0.9 * products / (pairs + 10)
    correlation[0] = 1
    return correlation, pairs
