"""The decorators that compile kernels and the functions they call."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.compiler import (
    KernelCompiler,
    LinkOnlyCompiler,
    cache_on_disk,
    ignore_literals,
)

# Everything but the flags that would let LLVM drop NaN and infinity handling.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_CALLEE = {"pipeline_class": LinkOnlyCompiler, "no_cpython_wrapper": True}


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(no_cfunc_wrapper=True, **options, **_OPTIONS)(function)
    cache_on_disk(dispatcher)
    return dispatcher


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that releases the GIL."""
    return _compiled(function, pipeline_class=KernelCompiler)


def linked(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels call by its address; see `linking`."""
    return _compiled(function, pipeline_class=KernelCompiler, no_cpython_wrapper=True)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that is inlined into kernels, once for each set of literal arguments."""
    return _compiled(function, forceinline=True, **_CALLEE)


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a large function that kernels call, once whatever their literal arguments."""
    dispatcher = _compiled(function, forceinline=False, **_CALLEE)  # Or a helper would pass it on.
    ignore_literals(dispatcher)
    return dispatcher


@intrinsic
def next_rolled(_: Any, counter: Any) -> Any:
    """counter + 1, hidden from LLVM so that it does not unroll the loop.

    Unrolling a short loop of varying length turns one mispredicted branch into three.
    """

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        word = arguments[0].type
        following = builder.add(arguments[0], word(1))
        return builder.asm(ir.FunctionType(word, [word]), "", "=r,0", [following], False)

    return types.int64(types.int64), emit


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """How many of a whole number's lowest bits are zero."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return bits(bits), emit
