"""The edges of some listed rows, copied side by side.

A large table's rows come from memory in time only if they are asked for about a hundred edges
ahead. That needs the edges in one array.
"""

from typing import Any

from numba import float32

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import next_rolled, subroutine
from fasttucker.kernels.cpu.runtime.memory import prefetch, span

_ROWS_AHEAD = 24
SPARE_EDGES = 32  # So many are copied at once. Most rows have no more.


@subroutine
def copy_edges(graph: Any, rows: Any, count: int, part: Any, own_scales: Any) -> None:
    """From (starts, columns, scales) to `part`'s first two. Both have `SPARE_EDGES` of room."""
    starts, columns, scales = graph
    total = 0
    source = span(columns, float32)
    target = span(part[1], float32)  # Only the bits are moved.
    for place in range(count):
        prefetch(starts, rows[min(place + 2 * _ROWS_AHEAD, count - 1)])
        later = starts[rows[min(place + _ROWS_AHEAD, count - 1)]]
        for line in range(0, SPARE_EDGES + 1, 16):
            prefetch(columns, later + line)
        edge = starts[rows[place]]
        end = starts[rows[place] + 1]
        at = total
        total = total + end - edge
        part[0][place + 1] = total
        own_scales[place] = scales[rows[place]]
        while at < total:
            simd.store(target, at, simd.load(source, edge, SPARE_EDGES))
            edge = edge + SPARE_EDGES
            at = next_rolled(at + SPARE_EDGES - 1)


@subroutine
def list_neighbors(columns: Any, edges: int, places: Any, out: Any) -> int:
    """List and count the rows that the edges point at, and point those at places in the list.

    The list ascends, so that the graph is then read in the order of its memory.
    `places` has room for every row, and holds no negative number between calls.
    """
    for edge in range(edges):
        places[columns[edge]] = -1
    found = 0
    for row in range(places.size):
        is_marked = places[row] < 0
        out[found] = row
        places[row] = found
        found += is_marked
    for edge in range(edges):
        columns[edge] = places[columns[edge]]
    return found
