"""The times of the week at which nothing is ever recorded, such as weekends or a shop's nights."""

from collections.abc import Sequence

import numpy as np

SECOND = 10**6
DAY = 86_400 * SECOND
_WEEK = 7 * DAY
_THURSDAY = 3 * DAY  # Time is counted from one.
_WEEKDAYS_SEEN = 10
_FEWEST_PASSES = 3
# An odd late opening does not open that hour on every day.
_SELDOM = 0.15
# How often gaps that fall at random may be taken for a closed time.
_CHANCE = 0.03
_FINEST = 60 * SECOND


def is_closed(closed: Sequence[int], clock: np.ndarray) -> np.ndarray:
    """`closed` has starts and ends in turn, in microseconds from the start of Monday."""
    return np.searchsorted(closed, (clock + _THURSDAY) % _WEEK, "right") % 2 == 1


def closed_times(clock: np.ndarray, step: int) -> tuple[int, ...]:
    """The closed times that readings at these times, `step` apart or more, show."""
    step = max(step, _FINEST)
    if DAY % step:
        return ()
    slots = np.unique((clock + _THURSDAY) // step)
    per_day = DAY // step
    days = np.unique(slots // per_day)
    closed_days = _unused(days, 7)
    if len(days) >= _WEEKDAYS_SEEN and (days % 7 < 5).all():
        closed_days[5:] = True
    closed = _unused(slots, 7 * per_day).reshape(7, per_day)
    closed |= closed_days[:, None] | _unused(slots, per_day)
    edges = np.flatnonzero(np.diff(closed.ravel(), prepend=False, append=False))
    return () if closed.all() else tuple((edges * step).tolist())


def _unused(slots: np.ndarray, period: int) -> np.ndarray:
    """Which places in a cycle are used too seldom for chance."""
    places = np.arange(period)
    seen = np.bincount(slots % period, minlength=period)
    passes = (slots[-1] - places) // period - (slots[0] - 1 - places) // period
    share = seen / np.maximum(passes, 1)
    usual = np.average(share, weights=seen)
    # A place that is used by luck counts as always used, so judge by its other passes.
    again = np.average((seen - 1) / np.maximum(passes - 1, 1), weights=seen)
    chance = period * (1 - min(again, 0.95)) ** (passes - 2 * seen).clip(0)
    return (share <= _SELDOM * usual) & (passes >= _FEWEST_PASSES) & (chance < _CHANCE)
