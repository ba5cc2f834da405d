"""The edges of some listed rows, copied side by side.

A large table's rows come from memory in time only if they are asked for about a hundred edges
ahead. That needs the edges in one array. `graph` and `part` are (starts, columns, weights).
"""

from typing import Any

from numba import float32

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import subroutine
from fasttucker.kernels.cpu.runtime.memory import prefetch, span

_ROWS_AHEAD = 16
_RUN = 32  # Edges that are copied at once: most rows have no more.


@subroutine
def place_edges(starts: Any, rows: Any, count: int, out: Any) -> None:
    total = 0
    for place in range(count):
        prefetch(starts, rows[min(place + 4 * _ROWS_AHEAD, count - 1)])
        total += starts[rows[place] + 1] - starts[rows[place]]
        out[place + 1] = total


@subroutine
def copy_edges(graph: Any, rows: Any, first: int, end: int, part: Any) -> None:
    """Those of rows[first:end], to where `place_edges` has put them."""
    starts, columns, weights = graph[0], span(graph[1], float32), graph[2]
    for place in range(first, end):
        prefetch(starts, rows[min(place + 2 * _ROWS_AHEAD, end - 1)])
        later = starts[rows[min(place + _ROWS_AHEAD, end - 1)]]
        for line in (0, 16):
            prefetch(columns, later + line)
            prefetch(weights, later + line)
        edge, at, stop = starts[rows[place]], part[0][place], part[0][place + 1]
        while at < stop:  # The columns travel as the bits of floats.
            words = simd.load_first(columns, edge, stop - at, _RUN)
            simd.store_first(span(part[1], float32), at, stop - at, words)
            simd.store_first(
                part[2], at, stop - at, simd.load_first(weights, edge, stop - at, _RUN)
            )
            edge, at = edge + _RUN, at + _RUN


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
        out[found], places[row] = row, found
        found += is_marked
    for edge in range(edges):
        columns[edge] = places[columns[edge]]
    return found
