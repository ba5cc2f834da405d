"""The normalised union of neighbour lists, in time linear in their size."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasttucker.kernels.cpu.runtime.jit import kernel


@kernel
def link_both_ways(neighbors: Any, starts: Any, columns: Any, weights: Any, seen: Any) -> None:
    """Lay out each row's self-loop, own list and incoming links, then squeeze out the repeats."""
    count, k = neighbors.shape
    for row in range(count):
        for place in range(k):
            starts[neighbors[row, place] + 1] += 1
    taken = 0
    for row in range(count):
        incoming = starts[row + 1]
        columns[taken] = row
        for place in range(k):
            columns[taken + 1 + place] = neighbors[row, place]
        starts[row + 1] = taken + 1 + k
        taken += 1 + k + incoming
    for row in range(count):
        for place in range(k):
            other = neighbors[row, place] + 1
            columns[starts[other]] = row
            starts[other] += 1
    begin = kept = 0
    for row in range(count):
        for edge in range(begin, starts[row + 1]):
            columns[kept] = column = columns[edge]
            kept += seen[column] != row + 1
            seen[column] = row + 1
        begin = starts[row + 1]
        starts[row + 1] = kept
    for row in range(count):
        seen[row] = 1 / np.sqrt(starts[row + 1] - starts[row])
    for row in range(count):
        for edge in range(starts[row], starts[row + 1]):
            weights[edge] = seen[row] * seen[columns[edge]]


def normalised_union(neighbors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """CSR row starts, columns and float64 weights, for int64 lists that are in range."""
    count, k = neighbors.shape
    starts = np.zeros(count + 1, np.int64)
    room = count * (2 * k + 1)
    columns = np.empty(room, np.int32)
    weights = np.empty(room)
    link_both_ways(neighbors.numpy(), starts, columns, weights, np.zeros(count))
    edges = starts[-1]
    return (
        torch.from_numpy(starts),
        torch.from_numpy(columns[:edges]),
        torch.from_numpy(weights[:edges]),
    )
