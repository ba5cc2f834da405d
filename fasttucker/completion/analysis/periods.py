"""Finding the cycles of an axis, such as a day and a week, from the spectrum of its series."""

import numpy as np
import pandas as pd
import scipy

from fasttucker.completion.analysis.series import Axis, SeriesIndex, ranges
from fasttucker.completion.analysis.variables import ranks_of

_MIN_CYCLES = 2.5
_LONGEST = 2200
_HARMONICS = 6
# A line of the spectrum stands this far above its surroundings, which chance does once in 250.
_LINE = 8.0
_PADDING = 8
_SURROUNDINGS = 24
_MAX_CELLS = 1 << 17
_MOST_CYCLES = 14
_MIN_DIP = 0.03


def find_periods(known: SeriesIndex, axis: Axis) -> tuple[int, ...]:
    """At most two periods, of which the second is a multiple of the first."""
    busy = known.along(axis).busy[0]
    span = int(busy[-1] - busy[0] + 1)
    if not 12 <= span <= 50 * len(busy):
        return ()
    series = _ranked_series(known, axis)
    prominence = _prominence(series[0])
    span = min(span, _MAX_CELLS)
    periods = np.arange(2, min(int(span / _MIN_CYCLES), _LONGEST) + 1)
    harmonics = np.arange(1, _HARMONICS + 1)[:, None]
    bins = np.rint(2 * (len(prominence) - 1) * harmonics / periods).astype(int)
    exists = 2 * harmonics <= periods
    lines = np.where(exists, np.log(prominence[bins.clip(max=len(prominence) - 1)] / _LINE), 0)
    # A missing harmonic costs little, as a smooth cycle has few.
    scores = (np.maximum(lines, 0.1 * lines) / np.sqrt(harmonics)).sum(axis=0) * (lines[0] > 0)
    if scores.max() <= 0:
        return ()
    # The strongest line places the period most exactly.
    near = np.abs(periods / periods[scores.argmax()] - 1) < 0.1
    best = int(periods[(np.exp(lines).sum(axis=0) * near).argmax()])
    # That may be the week, or only the rhythm of the gaps, and a part of it may explain as much.
    parts = [x for x in periods[: best // 2].tolist() if best % x == 0]
    shares = np.array([_explained(series, x) for x in parts]) / max(_explained(series, best), 1e-9)
    if (shares > 0.97).any():
        best = parts[int(np.argmax(shares > 0.97))]
    elif strong := [
        x for x, share in zip(parts, shares, strict=True) if share > 0.4 and 4 * x <= best
    ]:
        return next(
            x for x in strong if shares[parts.index(x)] > 0.9 * shares[parts.index(strong[-1])]
        ), best
    if best > 100 and scores[periods == 7] > scores.max() / 4:  # Weeks within a year.
        return 7, round(best / 7) * 7
    times = _repeats_after(series, best)
    if 1 < times <= 3:  # What was found is a harmonic.
        best *= times
        times = _repeats_after(series, best)
    return (best, best * times) if times > 1 else (best,)


def find_rhythm(known: SeriesIndex, axis: Axis) -> int | None:
    """The number of steps after which the gaps recur, if they do."""
    seen = _ranked_series(known, axis)[1]
    seen -= seen.mean(axis=1, keepdims=True)
    power = (np.abs(scipy.fft.rfft(seen, 2 * seen.shape[1])) ** 2).sum(axis=0)
    alike = scipy.fft.irfft(power)[: min(seen.shape[1] // 4, _LONGEST)]
    if len(alike) < 3 or alike[0] <= 0:
        return None
    # A long gap is like itself at every small lag; a rhythm is like itself again after a dip.
    rises = alike - np.minimum.accumulate(alike)
    peaks = np.flatnonzero((rises[1:-1] > 0.85 * rises.max()) & (np.diff(alike)[1:] <= 0)) + 1
    return int(peaks[0]) if len(peaks) and rises.max() > 0.1 * alike[0] else None


def _ranked_series(known: SeriesIndex, axis: Axis) -> np.ndarray:
    """(2, series, steps): the ranks within the longest series, from the first step with any entry
    and with zeros in the gaps, and ones where there are entries."""
    series = known.along(axis)
    first, last = series.busy[0][[0, -1]]
    size = min(last - first + 1, _MAX_CELLS)
    chosen = np.argsort(-series.lengths, kind="stable")[: max(1, _MAX_CELLS // size)]
    at = ranges(series.starts[chosen], series.lengths[chosen])
    number = np.repeat(np.arange(len(chosen)), series.lengths[chosen])
    at, number = (x[series.steps[at] - first < size] for x in (at, number))
    ranks = pd.Series(ranks_of(known.data.values[series.order[at]])).groupby(number)
    dense = np.zeros((2, len(chosen), size), np.float32)
    scores = (ranks.obj - ranks.transform("mean")) / (ranks.transform("std", 0) + 1e-9)
    dense[:, number, series.steps[at] - first] = scores, np.ones(len(at))
    return dense


def _explained(series: np.ndarray, period: int) -> float:
    """The share of the variance that a profile of this period explains, beyond chance."""
    padded = np.pad(series, [(0, 0), (0, 0), (0, -series.shape[2] % period)])
    sums, counts = padded.reshape(2, len(series[0]), -1, period).sum(axis=2)
    fitted = (sums**2 / counts.clip(1)).sum() / counts.sum()
    used = np.count_nonzero(counts) / counts.sum()
    return float((fitted - used) / max(1 - used, 0.1))


def _repeats_after(series: np.ndarray, period: int) -> int:
    """The number of cycles after which values are more alike than a cycle sooner or later."""
    cycles = series.shape[2] // period
    most = min(_MOST_CYCLES, int(cycles / 2.1))
    values, seen = series[..., : cycles * period].reshape(2, -1, cycles, period)
    if most < 2:
        return 1

    def spreads(apart: int) -> np.ndarray:
        """For each cycle, how much it differs from a later one."""
        both = seen * np.roll(seen, -apart, axis=1)
        squares = ((values - np.roll(values, -apart, axis=1)) ** 2 * both).sum(axis=(0, 2))
        return squares / (both.sum() / cycles + 1e-9)

    found = [spreads(apart) for apart in range(1, most + 2)]
    depths = np.zeros(most + 1)
    for apart in range(2, most + 1):
        own = found[apart - 1]
        gains = (found[apart - 2] + found[apart]) / 2 - found[apart - 1]
        # Weeks are so common that less evidence will do.
        is_clear = gains.mean() * np.sqrt(cycles) > (1.5 if apart == 7 else 4) * gains.std()
        if is_clear and own.mean() < min(found[apart - 2].mean(), found[apart].mean()):
            depths[apart] = gains.mean() / (own.mean() + 1e-3)
    # Every multiple of the true number dips too.
    return int(np.argmax(depths > depths.max() / 2)) if depths.max() > _MIN_DIP else 1


def _prominence(series: np.ndarray) -> np.ndarray:
    """The pooled spectrum, divided by its running median."""
    steps = series.shape[1]
    # Differences flatten the spectrum, so that its slope leaks into no line.
    flat = np.diff(series, axis=1, prepend=series[:, :1]) + 0.1 * series
    length = 2 * scipy.fft.next_fast_len(_PADDING * steps // 2, real=True)
    power = (np.abs(scipy.fft.rfft(flat, length)) ** 2).sum(axis=0, dtype=np.float64)
    power += 1e-6 * power.mean() + 1e-30
    coarse = np.pad(power[::_PADDING], _SURROUNDINGS // 2, "reflect")
    floor = np.median(np.lib.stride_tricks.sliding_window_view(coarse, _SURROUNDINGS + 1), axis=1)
    return power / np.interp(np.arange(len(power)) / _PADDING, np.arange(len(floor)), floor)
