"""Finding the cycles of an axis, such as a day and a week, from the spectrum of its series."""

import numpy as np
from scipy import fft

from fasttucker.completion.analysis.lags import ranked_series
from fasttucker.completion.analysis.series import Axis, SeriesIndex

_MIN_CYCLES, _LONGEST, _HARMONICS = 2.5, 2200, 6
# A line of the spectrum stands this far above its surroundings, which chance does once in 250.
_LINE = 8.0
_PADDING, _SURROUNDINGS = 8, 24
_MAX_STEPS = 1 << 17


def find_periods(known: SeriesIndex, axis: Axis) -> tuple[int, ...]:
    """At most two periods, of which the second is a multiple of the first."""
    busy = known.along(axis).busy[0]
    span = int(busy[-1] - busy[0] + 1)
    if not 12 <= span <= 50 * len(busy):
        return ()
    prominence = _prominence(ranked_series(known, axis, _MAX_STEPS, 1 << 17)[0])
    span = min(span, _MAX_STEPS)
    periods = np.arange(2, min(int(span / _MIN_CYCLES), _LONGEST) + 1)
    harmonics = np.arange(1, _HARMONICS + 1)[:, None]
    bins = np.rint(2 * (len(prominence) - 1) * harmonics / periods).astype(int)
    exists = 2 * harmonics <= periods
    lines = np.where(exists, np.log(prominence[bins.clip(max=len(prominence) - 1)] / _LINE), 0)

    def scores(shared: np.ndarray | bool) -> np.ndarray:
        """A missing harmonic costs little, as a smooth cycle has few."""
        own = np.where(shared, 0, np.maximum(lines, 0.1 * lines)) / np.sqrt(harmonics)
        return np.where(lines[:2].max(axis=0) > 0, own.sum(axis=0), 0)

    found = scores(False) * (lines[0] > 0)
    if found.max() <= 0:
        return ()
    chain = [int(periods[found.argmax()])]
    # The strongest cycle may be the week, so look for a shorter one too.
    shorter = found * (chain[0] % periods == 0) * (4 * periods <= chain[0]) * (periods > 6)
    if shorter.max() > found.max() / 2:
        return int(periods[shorter.argmax()]), chain[0]
    while len(chain) < 2:
        longer = scores(harmonics * chain[0] % periods == 0) * (periods % chain[0] == 0)
        if longer.max() <= 0.5:
            break
        period = int(periods[longer.argmax()])
        chain = [period] if period <= 3 * chain[0] else [chain[0], period]
    return tuple(chain)


def _prominence(series: np.ndarray) -> np.ndarray:
    """The pooled spectrum, divided by its running median."""
    steps = series.shape[1]
    # Differences flatten the spectrum, so that its slope leaks into no line.
    flat = np.diff(series, axis=1, prepend=series[:, :1]) + 0.1 * series
    length = 2 * fft.next_fast_len(_PADDING * steps // 2, real=True)
    power = (np.abs(fft.rfft(flat, length)) ** 2).sum(axis=0, dtype=np.float64)
    power += 1e-6 * power.mean() + 1e-30
    coarse = np.pad(power[::_PADDING], _SURROUNDINGS // 2, "reflect")
    floor = np.median(np.lib.stride_tricks.sliding_window_view(coarse, _SURROUNDINGS + 1), axis=1)
    return power / np.interp(np.arange(len(power)) / _PADDING, np.arange(len(floor)), floor)
