"""Appending to an array in time that follows the new rows, without changing what others hold."""

import math
import threading

import numpy as np

# Two threads may append to the same array, and only one can have the rows after it.
_CLAIMING = threading.Lock()


class _Room(np.ndarray):
    """Memory whose first `used` rows are taken."""

    used: int


def appended(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Their concatenation. It shares the memory of an `array` that this function returned, unless
    something else has been appended to that already. Neither may be written to."""
    room = array.base
    length = len(array) + len(rows)
    dtype = np.result_type(array, rows)
    with _CLAIMING:
        is_last = isinstance(room, _Room) and room.used == len(array) and array.flags.c_contiguous
        if not (
            is_last and isinstance(room, _Room) and length <= len(room) and dtype == room.dtype
        ):
            # Pages that are never touched cost no memory.
            room = _Room((math.ceil(1.5 * length), *array.shape[1:]), dtype)
            room[: len(array)] = array
        room.used = length
    room[len(array) : length] = rows
    return np.ndarray((length, *array.shape[1:]), dtype, room)
