"""Compiling kernels: options, compile-time constants and the disk cache."""

import contextlib
import functools
import hashlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import caching, cgutils
from numba.core.imputils import lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, intrinsic, models, register_model, unbox

# Everything but the flags that would let LLVM drop NaN and infinity handling.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}


@functools.cache
def _sources_digest() -> bytes:
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sorted(Path(__file__).parents[1].glob("**/*.py")):
        if path.parent.name != "gpu":
            digest.update(path.read_bytes())
    return digest.digest()


class _FilePerSignatureCache(caching.FunctionCache):
    """Numba's cache shares one unlocked index among signatures and watches one source file.

    Here each signature has its own files, stamped with every kernel source, so processes cannot
    mix up each other's entries and an edited helper never leaves stale code behind.
    """

    def _select(self, signature: Any, codegen: Any) -> None:
        key = hashlib.sha256(repr((signature, codegen.magic_tuple())).encode())
        key.update(_sources_digest())
        name = f"{self._impl.filename_base}.{key.hexdigest()[:24]}"
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = caching.IndexDataCacheFile(self._cache_path, name, stamp)

    def load_overload(self, signature: Any, context: Any) -> Any:
        self._select(signature, context.codegen())
        return super().load_overload(signature, context)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._select(signature, result.codegen)
        with contextlib.suppress(OSError):  # A full disk costs a recompile, not the call.
            super().save_overload(signature, result)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point that releases the GIL and is cached on disk."""
    dispatcher = numba.njit(no_cfunc_wrapper=True, **_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        dispatcher._cache = _FilePerSignatureCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and that LLVM inlines into them."""
    return _callee(function, forceinline=True)


def subroutine(function: Callable[..., Any]) -> Any:
    """Like `helper`, but large enough for LLVM to decide whether to inline it."""
    return _callee(function, forceinline=False)


def _callee(function: Callable[..., Any], forceinline: bool) -> Any:
    return numba.njit(
        forceinline=forceinline, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS
    )(function)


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


class Plan:
    """Compile-time constants. A kernel is compiled once for each distinct plan that it is given.

    Inside a kernel, an int attribute is a literal, a tuple of ints is a constant tuple, a Numba
    scalar type is callable as a cast, a `helper` or `subroutine` is callable, and plans nest.
    """

    def __init__(self, **constants: Any) -> None:
        self.__dict__.update(constants)
        self._numba_type_ = PlanType({key: _by_name(value) for key, value in constants.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def _by_name(value: Any) -> Any:
    """Functions enter a cache key by name: their pickles differ from process to process."""
    if isinstance(value, Plan):
        return value._numba_type_
    return f"{value.__module__}:{value.__name__}" if hasattr(value, "py_func") else value


class PlanType(types.Dummy):
    def __init__(self, constants: dict[str, Any]) -> None:
        self.constants = constants
        digest = hashlib.sha256(repr(sorted(constants.items())).encode()).hexdigest()
        super().__init__(f"Plan{digest[:20]}")


register_model(PlanType)(models.OpaqueModel)


@unbox(PlanType)
def _unbox_plan(plan: PlanType, value: Any, unboxer: Any) -> Any:
    return NativeValue(unboxer.context.get_dummy_value())


@infer_getattr
class _PlanAttributes(AttributeTemplate):
    key = PlanType

    def generic_resolve(self, plan: PlanType, name: str) -> Any:
        value = plan.constants[name]
        if isinstance(value, types.Number):
            return types.NumberClass(value)
        if isinstance(value, PlanType):
            return value
        if isinstance(value, str):
            return types.Dispatcher(pkgutil.resolve_name(value))
        if isinstance(value, tuple):
            return types.UniTuple(types.int64, len(value))
        return types.literal(int(value))


@lower_getattr_generic(PlanType)
def _lower_plan_attribute(context: Any, builder: Any, plan: PlanType, _: Any, name: str) -> Any:
    value = plan.constants[name]
    if isinstance(value, types.Type | str):
        return context.get_dummy_value()
    if isinstance(value, tuple):
        return cgutils.pack_array(builder, [context.get_constant(types.int64, v) for v in value])
    return context.get_constant(types.int64, int(value))
