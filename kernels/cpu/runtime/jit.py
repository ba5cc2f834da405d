"""The decorators that compile kernels and the functions they call."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.compiler import FilePerSignatureCache, LinkOnlyCompiler

# Everything but the flags that would let LLVM drop NaN and infinity handling.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_CALLEE = {"pipeline_class": LinkOnlyCompiler, "no_cpython_wrapper": True}


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher = numba.njit(no_cfunc_wrapper=True, **options, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = FilePerSignatureCache(function)
    return dispatcher


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that releases the GIL."""
    return _compiled(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that is inlined into kernels, once for each set of literal arguments."""
    return _compiled(function, forceinline=True, **_CALLEE)


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a large function that kernels call, once whatever their literal arguments."""
    dispatcher = _compiled(function, **_CALLEE)
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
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
