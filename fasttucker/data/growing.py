"""Appending to an array in time that follows the new rows, without changing what others hold."""

import math

import numpy as np


class _Room(np.ndarray):
    """Memory whose first `used` rows are taken."""

    used: int


def appended(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Their concatenation. It shares the memory of an `array` that this function returned, unless
    something else has been appended to that already. Neither may be written to."""
    room, length, dtype = array.base, len(array) + len(rows), np.result_type(array, rows)
    shape = length, *array.shape[1:]
    is_last = isinstance(room, _Room) and room.used == len(array) and array.flags.c_contiguous
    if not (is_last and isinstance(room, _Room) and length <= len(room) and dtype == room.dtype):
        # Pages that are never touched cost no memory.
        room = _Room((math.ceil(1.5 * length), *shape[1:]), dtype)
        room[: len(array)] = array
    room[len(array) : length], room.used = rows, length
    return np.ndarray(shape, dtype, room)
