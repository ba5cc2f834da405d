"""Finding the cycles of an axis, such as a day and a week, from the spectrum of its series."""

import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy

from fasttucker.completion.analysis.series import Axis, SeriesIndex

_MIN_CYCLES = 2.5
_LONGEST = 2200
# A line of the spectrum stands this far above its surroundings, which chance does once in 250.
_LINE = 8.0
_PADDING = 8
_MAX_CELLS = 1 << 17


def find_periods(known: SeriesIndex, axis: Axis) -> tuple[int, ...]:
    return periods_in(_longest_series(known, axis))


def periods_in(table: np.ndarray) -> tuple[int, ...]:
    """At most two periods of a (steps, series) table, the second a multiple of the first."""
    steps = len(table)
    seen = np.isfinite(table)
    if not 12 <= steps <= 50 * seen.any(axis=1).sum():
        return ()
    ranks = pd.DataFrame(table).rank(pct=True)
    scores = np.nan_to_num((ranks - ranks.mean()) / (ranks.std() + 1e-9))
    series = np.array([scores.T, seen.T], np.float32)
    prominence = _prominence(series[0])
    periods = np.arange(2, min(int(steps / _MIN_CYCLES), _LONGEST) + 1)
    harmonics = np.arange(1, 7)[:, None]
    bins = np.rint(_PADDING * steps * harmonics / periods).astype(int)
    lines = np.log(prominence.take(bins, mode="clip") / _LINE) * (2 * harmonics <= periods)
    # A missing harmonic costs little, as a smooth cycle has few.
    scores = (np.maximum(lines, 0.1 * lines) / np.sqrt(harmonics)).sum(axis=0) * (lines[0] > 0)
    if scores.max() <= 0:
        return ()
    # The strongest line places the period most exactly.
    near = np.abs(periods / periods[scores.argmax()] - 1) < 0.1
    best = int(periods[(np.exp(lines).sum(axis=0) * near).argmax()])
    explained = functools.cache(functools.partial(_explained, series))

    def longer(period: int, multiples: Sequence[int], doubt: float) -> int:
        """The multiple that explains most of the rest, if that is enough for so few cycles."""
        gains = {period: 0.025} | {
            x: (explained(x) - explained(period)) / (1.02 - explained(period)) - doubt * x / steps
            for x in (period * k for k in multiples)
            if 2 * x <= steps
        }
        return max(gains, key=gains.__getitem__)

    # That may be the week, or only the rhythm of the gaps, and a part of it may explain as much.
    shares = {x: explained(x) / max(explained(best), 1e-9) for x in range(2, best) if best % x == 0}
    strong = [x for x in shares if shares[x] > 0.4 and 4 * x <= best]
    if whole := [x for x in shares if shares[x] > 0.97]:
        best = whole[0]
    elif strong:
        return next(x for x in strong if shares[x] > 0.9 * shares[strong[-1]]), best
    if best > 100 and scores[periods == 7] > scores.max() / 4:  # Weeks within a year.
        return 7, round(best / 7) * 7
    best = longer(best, (2, 3), 1)  # What was found may be a harmonic.
    # Weeks are so common that less evidence will do.
    other = longer(best, range(4, 15), 2)
    return tuple(sorted({best, other if other > best else longer(best, (5, 7), 0.4)}))


def find_rhythm(known: SeriesIndex, axis: Axis) -> int | None:
    """The number of steps after which the gaps recur, if they do."""
    seen = np.isfinite(_longest_series(known, axis).T)
    alike = scipy.fft.irfft(_power(seen - seen.mean(axis=1, keepdims=True), 2))
    alike = alike[: min(seen.shape[1] // 4, _LONGEST) + 1]
    # A long gap is like itself at every small lag; a rhythm is like itself again after a dip.
    rises = alike - np.minimum.accumulate(alike)
    peaks = np.flatnonzero((rises[:-1] > 0.85 * rises.max()) & (np.diff(alike) <= 0))
    return int(peaks[0]) if len(peaks) and rises.max() > 0.1 * alike[0] else None


def _longest_series(known: SeriesIndex, axis: Axis) -> np.ndarray:
    """A (steps, series) table from the first step with any entry, with NaN in the gaps."""
    series = known.along(axis)
    steps = series.steps - series.steps.min()
    size = min(steps.max() + 1, _MAX_CELLS)
    rows = np.argsort(np.argsort(-series.lengths, kind="stable"))[series.numbers]
    at = (rows < _MAX_CELLS // size) & (steps < size)
    table = np.full((rows[at].max(initial=0) + 1, size), np.nan)
    table[rows[at], steps[at]] = known.data.values[series.order[at]]
    return table.T


def _power(table: np.ndarray, padding: int) -> np.ndarray:
    return (np.abs(scipy.fft.rfft(table, padding * table.shape[1])) ** 2).sum(axis=0, dtype=float)


def _explained(series: np.ndarray, period: int) -> float:
    """The share of the variance that a profile of this period explains, beyond chance."""
    whole = series[..., : series.shape[2] // period * period]
    sums, counts = whole.reshape(*series.shape[:2], -1, period).sum(axis=2)
    used = np.count_nonzero(counts)
    return ((sums**2 / counts.clip(1)).sum() - used) / max(counts.sum() - used, 0.1 * counts.sum())


def _prominence(table: np.ndarray) -> np.ndarray:
    """The pooled spectrum, divided by its running median."""
    # Differences flatten the spectrum, so that its slope leaks into no line.
    power = _power(np.diff(table, prepend=table[:, :1]) + 0.1 * table, _PADDING)
    power += 1e-6 * power.mean() + 1e-30
    floor = scipy.ndimage.median_filter(power[::_PADDING], 25, mode="mirror")
    return power / np.interp(np.arange(len(power)) / _PADDING, np.arange(len(floor)), floor)
