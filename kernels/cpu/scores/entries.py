"""How kernels see a batch of coordinates.

One compiled kernel serves int32 and int64 indices of any strides: it reads 32-bit words, and an
index that is in range lives wholly in its low word.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from numba import types

from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import span

if TYPE_CHECKING:
    from torch import Tensor

# What a score kernel does with `per_entry`: write scores to it, read the upstream gradient from
# it, or read targets from it and differentiate the loss.
PREDICT, BACKWARD, TRAIN = range(3)


def describe(indices: "Tensor", modes: Sequence[int]) -> tuple[Any, ...]:
    """Non-empty (n, order) indices as a kernel argument, with their columns in `modes`' order."""
    words = indices.element_size() // 4
    row_stride, column_stride = indices.stride()
    count, order = indices.shape
    extent = (count - 1) * row_stride + (order - 1) * column_stride + 1
    columns = tuple([mode * column_stride * words for mode in modes])
    return (indices.data_ptr(), extent * words), row_stride * words, columns, words - 1


@helper
def open_entries(described: Any, first: int) -> Any:
    """The entries from `first` on, for `row_of`."""
    return span(described[0], types.int32)[first * described[1] :], described[1], described[2]


@helper
def row_of(entries: Any, entry: int, mode: int) -> int:
    return entries[0][entry * entries[1] + entries[2][mode]]


@helper
def all_in_range(plan: Any, described: Any, first: int, count: int, params: Any) -> bool:
    entries = open_entries(described, first)
    words, stride, columns = entries
    outside = 0
    for mode in range(plan.order):
        last = params[mode].size // plan.ranks[mode] - 1
        if described[3]:
            wide = span((described[0][0], described[0][1] // 2), types.int64)
            outside |= _sign_if_outside(
                wide[(first * stride + columns[mode]) // 2 :], stride // 2, count, last, plan.order
            )
        else:
            outside |= _sign_if_outside(words[columns[mode] :], stride, count, last, plan.order)
    return outside >= 0


@helper
def _sign_if_outside(rows: Any, stride: int, count: int, last: int, order: int) -> int:
    outside = 0
    if stride == order:  # A constant stride lets LLVM vectorise, as it does for stride 1.
        for entry in range(count):
            outside |= rows[entry * order] | (last - rows[entry * order])
    else:
        for entry in range(count):
            outside |= rows[entry * stride] | (last - rows[entry * stride])
    return outside
