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
_MOST_CYCLES, _MIN_DIP = 14, 0.03


def find_periods(known: SeriesIndex, axis: Axis) -> tuple[int, ...]:
    """At most two periods, of which the second is a multiple of the first."""
    busy = known.along(axis).busy[0]
    span = int(busy[-1] - busy[0] + 1)
    if not 12 <= span <= 50 * len(busy):
        return ()
    series = ranked_series(known, axis, _MAX_STEPS, 1 << 17)
    prominence, span = _prominence(series[0]), min(span, _MAX_STEPS)
    periods = np.arange(2, min(int(span / _MIN_CYCLES), _LONGEST) + 1)
    harmonics = np.arange(1, _HARMONICS + 1)[:, None]
    bins = np.rint(2 * (len(prominence) - 1) * harmonics / periods).astype(int)
    exists = 2 * harmonics <= periods
    lines = np.where(exists, np.log(prominence[bins.clip(max=len(prominence) - 1)] / _LINE), 0)
    # A missing harmonic costs little, as a smooth cycle has few.
    scores = (np.maximum(lines, 0.1 * lines) / np.sqrt(harmonics)).sum(axis=0) * (lines[0] > 0)
    if scores.max() <= 0:
        return ()
    best = int(periods[scores.argmax()])
    # The strongest cycle may be the week or the year, and then a shorter one matters too.
    shorter = (
        scores * (periods > 6) * ((periods * 7 == best) | (periods * 20 < best) & (periods < 32))
    )
    if shorter.max() > scores.max() / (4 if periods[shorter.argmax()] * 7 == best else 1.5):
        period = int(periods[shorter.argmax()])
        return period, round(best / period) * period
    times = _repeats_after(series, best)
    if 1 < times <= 3:  # What was found is a harmonic.
        best *= times
        times = _repeats_after(series, best)
    return (best, best * times) if times > 1 else (best,)


def _repeats_after(series: np.ndarray, period: int) -> int:
    """The number of cycles after which values are more alike than a cycle sooner or later."""
    most = min(_MOST_CYCLES, int(series.shape[2] / period / 2.1))

    def difference(cycles: int) -> float:
        (early, had), (late, has) = series[..., : -cycles * period], series[..., cycles * period :]
        return float(((early - late) ** 2 * had * has).sum() / ((had * has).sum() + 1e-9)) + 1e-3

    spreads = np.array([difference(cycles) for cycles in range(1, most + 2)])
    dips = spreads[1:-1] / np.minimum(spreads[:-2], spreads[2:])
    depths = np.append(1 - dips, 0)
    # Every multiple of the true number dips too.
    return int(np.argmax(depths > depths.max() / 2)) + 2 if depths.max() > _MIN_DIP else 1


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
