"""From a caller's int32 or int64 indices, of any strides, to checked records."""

from typing import Any

from numba import types
from torch import Tensor

from fasttucker.kernels.cpu.runtime.jit import helper, next_rolled
from fasttucker.kernels.cpu.runtime.memory import carve, prefetch, span

_SHORT_CHUNK = 512
_TOO_LARGE = 2**31 - 1  # No mode has this row.


def describe(indices: Tensor | None, modes: tuple[int, ...]) -> tuple[Any, ...]:
    """Non-empty (n, order) indices as a kernel argument, with their columns in `modes`' order.

    With None, entry i reads row i of every factor.
    """
    if indices is None:
        return (0, 0), 0, modes, 0
    count, order = indices.shape
    row_stride, column_stride = indices.stride()
    extent = (count - 1) * row_stride + (order - 1) * column_stride + 1
    columns = modes if column_stride == 1 else tuple([mode * column_stride for mode in modes])
    return (indices.data_ptr(), extent), row_stride, columns, indices.element_size()


@helper
def _narrow(index: int) -> int:
    return min(types.uint64(index), types.uint64(_TOO_LARGE))


@helper
def pack_records(plan: Any, described: Any, first: int, count: int, memory: Any) -> Any:
    """The records of `count` entries from `first` on, and the rest of `memory`."""
    where, stride, columns, size = described
    short = span(where, types.int32)[first * stride :]
    long = span(where, types.int64)[first * stride :]
    is_contiguous = stride == plan.order
    for mode in range(plan.order):
        is_contiguous &= columns[mode] == mode
    if is_contiguous and size == 4:
        return short, memory
    records, memory = carve(memory, count * plan.order, types.int32)
    if size == 0:
        for word in range(records.size):
            records[word] = first + types.uint32(word) // types.uint32(plan.order)
        return records, memory
    for word in range(records.size if is_contiguous else 0):
        records[word] = _narrow(long[word])
    entry = count if is_contiguous else 0
    while entry < count:  # Kept scalar: LLVM would gather and scatter, which is slower.
        for mode in range(plan.order):
            at = entry * stride + columns[mode]
            index = short[at] if size == 4 else types.int32(_narrow(long[at]))
            records[entry * plan.order + mode] = index
        entry = next_rolled(entry)
    for word in range(0, count * stride if count <= _SHORT_CHUNK and stride <= 8 else 0, 8):
        prefetch(long, count * stride + word)  # The next chunk arrives while this one is scored.
    return records, memory


@helper
def all_in_range(plan: Any, records: Any, count: int, params: Any, ranks: Any, memory: Any) -> bool:
    lasts = carve(memory, plan.order, types.int32)[0]
    signs = types.int32(0)
    for mode in range(plan.order):
        lasts[mode] = params[mode].size // ranks[mode] - 1
    for entry in range(count):
        for mode in range(plan.order):
            row = records[entry * plan.order + mode]
            signs = types.int32(signs | row | types.int32(lasts[mode] - row))
    return signs >= 0
