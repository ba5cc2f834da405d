"""Explicit vectors for Numba, which LLVM lowers for any CPU.

A tile is a small matrix held in registers, with a compile-time shape. A vector is a tile of one row
and a column is a tile of one scalar a row. `+ - * /` broadcast among tiles and scalars as NumPy
does, and a product followed by a sum becomes a fused multiply-add. Sources and targets are spans or
contiguous arrays, addressed by flat offset. Heights and widths are literals: ints written in the
kernel, global ints, or attributes of a `Plan`.
"""

from fasttucker.kernels.cpu.runtime.simd.access import (
    add_to,
    column,
    fill,
    load,
    load_first,
    load_rows,
    load_rows_first,
    store,
    store_first,
    store_rows,
)
from fasttucker.kernels.cpu.runtime.simd.arithmetic import (
    absolute,
    any_greater,
    exp,
    if_less,
    log,
    sqrt,
)
from fasttucker.kernels.cpu.runtime.simd.reductions import sum_each_row, sum_rows, total, transpose
from fasttucker.kernels.cpu.runtime.simd.tile import (
    REGISTERS,
    VECTOR_BYTES,
    lanes_of,
    registers_for,
)

__all__ = [
    "REGISTERS",
    "VECTOR_BYTES",
    "absolute",
    "add_to",
    "any_greater",
    "column",
    "exp",
    "fill",
    "if_less",
    "lanes_of",
    "load",
    "load_first",
    "load_rows",
    "load_rows_first",
    "log",
    "registers_for",
    "sqrt",
    "store",
    "store_first",
    "store_rows",
    "sum_each_row",
    "sum_rows",
    "total",
    "transpose",
]
