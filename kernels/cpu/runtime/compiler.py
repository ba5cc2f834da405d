"""Every use of Numba's internals. Check this file before raising Numba's version limit."""

import functools
import gc
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.core import (
    caching,
    cgutils,
    codegen,
    compiler,
    datamodel,
    lowering,
    serialize,
    typed_passes,
)
from numba.core.compiler_machinery import register_pass
from numba.core.runtime import rtsys
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.extending import infer_getattr

from fasttucker.kernels.cpu.runtime.cache import read_entry, write_entry

__all__ = ["cgutils"]  # Helpers for writing LLVM code.


def target_features() -> list[str]:
    """The instruction sets that kernels are compiled for, such as "+avx2"."""
    chosen = numba.config.CPU_FEATURES
    return str(codegen.get_host_cpu_features() if chosen is None else chosen).split(",")


def type_operator(function: Any, typer: Callable[..., Any]) -> None:
    """`typer(*types)` gives a signature or None. Unlike `type_callable`, it binds no arguments."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, arguments: Any, _: Any) -> Any:
            return typer(*arguments)


def type_attributes(owner: type, typer: Callable[[Any, str], Any]) -> None:
    """`typer(type, name)` gives the type of any attribute of `owner`."""

    @infer_getattr
    class Template(AttributeTemplate):
        key = owner

        def generic_resolve(self, kind: Any, name: str) -> Any:
            return typer(kind, name)


def ignore_literals(dispatcher: Any) -> None:
    """Compile a function once for all values of its literal arguments."""
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)


def emit_call(context: Any, builder: Any, function: Any, call: Any, arguments: Any) -> None:
    """Call a compiled function from plain LLVM code, which has no way to pass on an exception."""
    compiled = function.overloads[call.args]
    context.add_linking_libs([compiled.library])
    context.call_internal_no_propagate(builder, compiled.fndesc, call, arguments)


def address_of(function: Any, signature: Any) -> int:
    function.compile(signature)
    compiled = function.overloads[signature.args]
    return int(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))


def emit_call_at(context: Any, builder: Any, address: Any, call: Any, arguments: Any) -> Any:
    """Call what `address_of` found, and pass on any exception."""
    convention = context.call_conv
    kinds = call.return_type, call.args
    function = builder.inttoptr(address, convention.get_function_type(*kinds).as_pointer())
    status, result = convention.call_function(builder, function, *kinds, arguments)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


class _LinkOnlyLibrary(codegen.JITCodeLibrary):
    """Keeps a function's LLVM code for its callers, and makes no machine code of its own."""

    _final_module: Any

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = module = self._final_module
        for function in module.functions:
            if not function.is_declaration and function.linkage == binding.Linkage.external:
                function.linkage = "linkonce_odr"
        # Numba still writes the function's environment to one of these variables.
        kept = [str(each) for each in module.global_variables if "NumbaEnv" in each.name]
        empty = str(self._codegen._create_empty_module(self.name))
        self._final_module = binding.parse_assembly("\n".join([empty, *kept]))


@functools.cache
def _is_counted(kind: Any) -> bool:
    return bool(datamodel.default_manager[kind].contains_nrt_meminfo())


class _Lower(lowering.Lower):
    """Numba takes every tuple apart to count references, even one that holds no array."""

    def incref(self, kind: Any, value: Any) -> None:
        if _is_counted(kind):
            super().incref(kind, value)

    def decref(self, kind: Any, value: Any) -> None:
        if _is_counted(kind):
            super().decref(kind, value)

    def delvar(self, name: str) -> None:
        if _is_counted(self.typeof(name)):
            super().delvar(name)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):
    _name = "fasttucker_lowering"
    lowering_class = _Lower


# For `with` blocks, closures, fused array expressions and inspection, which kernels do without.
_UNUSED_PASSES = {
    "with_lifting",
    "inline_closure_likes",
    "make_function_op_code_to_jit_function",
    "inline_inlinables",
    "nopython_rewrites",
    "annotate_types",
}


class KernelCompiler(compiler.Compiler):
    """Numba's compiler, less the work that kernels have no use for."""

    library = codegen.JITCodeLibrary

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = self.library(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        has_closure = any(map(inspect.iscode, state.func_id.code.co_consts))
        pipeline.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in pipeline.passes
            if has_closure or step.name() not in _UNUSED_PASSES
        ]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        """With torch loaded, looking for garbage took a sixth of the time."""
        collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if collecting:
                gc.enable()


class LinkOnlyCompiler(KernelCompiler):
    """For functions that only compiled code calls.

    Numba otherwise optimises and emits each function together with all its callees, so the time to
    compile a kernel multiplies with the depth of its calls.
    """

    library = _LinkOnlyLibrary


def _modules_of(kind: Any) -> Iterator[str]:
    """The modules whose functions or classes an argument of this type brings along."""
    yield from getattr(kind, "modules", ())
    if isinstance(kind, types.BaseNamedTuple):
        yield kind.instance_class.__module__
    for member in kind if isinstance(kind, tuple | types.BaseTuple) else ():
        yield from _modules_of(member)


class _Cache(caching.NullCache):
    """One checked file for each signature.

    Numba's own cache shares an unlocked index among signatures, watches a single source file,
    raises on a damaged entry, and imports its whole compiler before it loads anything.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _files(self) -> Any:
        try:
            return caching.CompileResultCacheImpl(self._function)
        except RuntimeError:  # No folder is writable: compile in each process.
            return None

    def _path(self, signature: Any, machine: Any) -> Path:
        function = self._function
        config = numba.config
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        settings = numba.__version__, config.BOUNDSCHECK, machine.magic_tuple()
        key = hashlib.sha256(repr((signature, settings, cells)).encode())
        if not function.__module__.startswith("fasttucker.kernels."):
            key.update(inspect.getsource(inspect.getmodule(function) or function).encode())
        name = f"{self._files.filename_base}.{key.hexdigest()[:24]}.nbc"
        return Path(self._files.locator.get_cache_path(), name)

    def load_overload(self, signature: Any, context: Any) -> Any:
        code = self._files and read_entry(self._path(signature, context.codegen()))
        if not code:
            return None
        rtsys.initialize(context)
        return self._files.rebuild(context, pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        if self._files and self._files.check_cachable(result):
            code = serialize.dumps(self._files.reduce(result))
            modules = self._function.__module__, *_modules_of(signature)
            write_entry(self._path(signature, result.codegen), code, modules)


def cache_on_disk(dispatcher: Any) -> None:
    dispatcher._cache = _Cache(dispatcher.py_func)


def cache_folder() -> str | None:
    """Where the runtime's own kernels are kept. None if no folder is writable."""
    files = _Cache(cache_folder)._files
    return files and files.locator.get_cache_path()
