"""What lies around a missing cell of a series × steps matrix, for a learned predictor."""

import math
from typing import Any

import numpy as np

from fasttucker.kernels.cpu.runtime.jit import helper, kernel

FAR = 255
PARTNERS = 12
CLOSEST = 4
COVARIANCES = 3
SHIFTS = 6
_OWN_STEPS = (0, 1, 2, 4)
# The columns that `describe` writes: differences, of which the first few say how large an error
# to expect, and then plain numbers.
TELLING = 4 + COVARIANCES
DIFFERENCES = TELLING + 6 + 7 + 2 * SHIFTS + 4 * CLOSEST
UNSIGNED = slice(2, 4)  # The sizes of recent steps.
PLAIN = COVARIANCES + SHIFTS + CLOSEST + 1


@kernel
def interpolate_rows(
    rows: Any, starts: Any, steps: Any, values: Any, filled: Any, distances: Any
) -> None:
    """Lay series out in these rows of `filled`, with straight lines across gaps and flat ends."""
    length = filled.shape[1]
    for series in range(len(rows)):
        row = rows[series]
        at = starts[series]
        last = starts[series + 1] - 1
        for step in range(length):
            while at < last and steps[at + 1] <= step:
                at += 1
            other = at + 1 if at < last and step > steps[at] else at
            share = (step - steps[at]) / max(steps[other] - steps[at], 1)
            filled[row, step] = values[at] + share * (values[other] - values[at])
            distances[row, step] = min(abs(step - steps[at]), abs(steps[other] - step), FAR)


@helper
def _at(filled: Any, row: int, step: int) -> float:
    return filled[row, min(max(step, 0), filled.shape[1] - 1)]


@helper
def _regress(covariance: Any, present: Any, count: int, root: Any, weights: Any) -> float:
    """Regress the last of the covariance's series on the present ones, by Cholesky's method.

    Returns the share of its variance that they explain."""
    explained = 0.0
    for i in range(count + 1):
        own = present[i] if i < count else PARTNERS
        for j in range(min(i + 1, count)):
            total = covariance[own, present[j]]
            for k in range(j):
                total -= root[i, k] * root[j, k]
            if j < i:
                root[i, j] = total * root[j, j]
            else:  # Pairwise estimates need not be positive definite; such a partner is left out.
                root[i, i] = 1 / math.sqrt(total) if total > 0.008 * covariance[own, own] else 0
    for i in range(count - 1, -1, -1):
        total = root[count, i]
        explained += total * total
        for k in range(i + 1, count):
            total -= root[k, i] * weights[k]
        weights[i] = total * root[i, i]
    return min(explained / covariance[PARTNERS, PARTNERS], 1.0)


@kernel
def describe(
    filled: Any,
    distances: Any,
    partners: Any,
    covariances: Any,
    means: Any,
    shifts: Any,
    cells: Any,
    guesses: Any,
    out: Any,
    room: Any,
) -> None:
    """A row of `out` for each of the `cells`, which are (series, step, the steps of the entries
    before and after). Values are given as differences from the cell's guess.

    `partners[s]` are the series most like s, or −1. `covariances[s, c]` is among them and, last, s:
    of the values, and of their short and long bends. `room` is scratch, PARTNERS + 4 rows square.
    """
    length = filled.shape[1]
    weights = room[PARTNERS + 1]
    present = room[PARTNERS + 2].view(np.int32)
    bends = room[PARTNERS + 3]
    for query in range(len(cells)):
        own = cells[query, 0]
        step = cells[query, 1]
        left = cells[query, 2]
        right = cells[query, 3]
        row = out[query]
        guess = guesses[query]
        share = (step - left) / (right - left) if right > left else 0.0
        line = (1 - share) * filled[own, left] + share * filled[own, right] - guess
        row[0] = filled[own, left] - guess
        row[1] = filled[own, right] - guess
        for back in range(6):
            row[2] += abs(_at(filled, own, left - back) - _at(filled, own, left - back - 1)) / 6
            row[3] += abs(_at(filled, own, right + back) - _at(filled, own, right + back + 1)) / 6
        for at in range(1, 4):
            row[TELLING + at - 1] = _at(filled, own, left - _OWN_STEPS[at]) - guess
            row[TELLING + at + 2] = _at(filled, own, right + _OWN_STEPS[at]) - guess

        # A partner helps if it has an entry much nearer than the cell's own series has.
        count = 0
        reach = max(1.0, 0.5 * distances[own, step])
        for number in range(PARTNERS):
            other = partners[own, number]
            if other < 0 or distances[other, step] >= reach:
                continue
            now = filled[other, step]
            bend = now - (1 - share) * filled[other, left] - share * filled[other, right]
            present[count] = number
            bends[count] = bend
            count += 1
            if number < CLOSEST:
                sign = math.copysign(1.0, covariances[own, 0, PARTNERS, number])
                column = DIFFERENCES - 4 * (number + 1)
                row[column] = sign * bend
                row[column + 1] = sign * (now - means[other]) + means[own] - guess
                row[column + 2] = sign * (_at(filled, other, step - 1) - now)
                row[column + 3] = sign * (_at(filled, other, step + 1) - now)
                row[DIFFERENCES + COVARIANCES + SHIFTS + number] = 1
        row[DIFFERENCES + PLAIN - 1] = count / PARTNERS
        for kind in range(COVARIANCES):
            row[DIFFERENCES + kind] = _regress(
                covariances[own, kind], present, count, room, weights
            )
            row[4 + kind] = line
            column = TELLING + 6
            for at in range(count):
                other = partners[own, present[at]]
                weight = weights[at]
                row[4 + kind] += weight * bends[at]
                if kind == 0:  # What the partners say of the cell, and of the gap's two ends.
                    row[column] += weight * (filled[other, step] - means[other])
                    row[column + 1] -= weight * (filled[other, left] - means[other])
                    row[column + 2] -= weight * (filled[other, right] - means[other])
                elif kind == 1:
                    row[column + 3] += weight * (_at(filled, other, step - 1) - filled[other, step])
                    row[column + 4] += weight * (_at(filled, other, step + 1) - filled[other, step])
                else:
                    row[column + 5] += weight * (_at(filled, other, left - 1) - filled[other, left])
                    row[column + 6] += weight * (
                        _at(filled, other, right + 1) - filled[other, right]
                    )
        row[TELLING + 6] += means[own] - guess
        row[TELLING + 7] += filled[own, left] - means[own]
        row[TELLING + 8] += filled[own, right] - means[own]

        for number in range(SHIFTS):
            shift = shifts[number]
            if shift and 0 <= step + shift < length and distances[own, step + shift] <= reach:
                then = filled[own, step + shift]
                column = TELLING + 13 + 2 * number
                ends = (1 - share) * _at(filled, own, left + shift)
                ends += share * _at(filled, own, right + shift)
                row[column] = line + then - ends
                row[column + 1] = then - guess
                row[DIFFERENCES + COVARIANCES + number] = 1
