"""Two changes to how Numba compiles and caches. They rest on its internals."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching, codegen, compiler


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


class LinkOnlyCompiler(compiler.Compiler):
    """For functions that only compiled code calls.

    Numba otherwise optimises and emits each function together with all its callees, so the time to
    compile a kernel multiplies with the depth of its calls.
    """

    def define_pipelines(self) -> Any:
        name = self.state.func_id.func_qualname
        self.state.library = _LinkOnlyLibrary(self.state.targetctx.codegen(), name)
        self.state.library.enable_object_caching()
        return super().define_pipelines()


def _sources_digest() -> bytes:
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for path in sorted(Path(__file__).parents[2].glob("**/*.py")):
        if path.parent.name != "gpu":
            digest.update(path.read_bytes())
    return digest.digest()


_SOURCES_DIGEST = _sources_digest()  # Now, in case the package is upgraded under this process.


class FilePerSignatureCache(caching.FunctionCache):
    """Numba's cache shares one unlocked index among signatures and watches one source file.

    Here each signature has its own files, stamped with every kernel source, so processes cannot
    mix up each other's entries and an edited helper never leaves stale code behind.
    """

    def _select(self, signature: Any, machine: Any) -> None:
        key = hashlib.sha256(repr((signature, machine.magic_tuple())).encode())
        key.update(_SOURCES_DIGEST)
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
