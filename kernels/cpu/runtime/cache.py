"""Compiled code on disk. An entry is used only while it is whole and its sources are unchanged."""

import ast
import contextlib
import functools
import hashlib
import json
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_PACKAGE = "fasttucker.kernels"
# Read now, in case the package is upgraded under this process.
_SOURCES = {
    ".".join((_PACKAGE, *path.relative_to(_ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): path.read_bytes()
    for path in _ROOT.glob("**/*.py")
    if path.parent.name != "gpu"
}
# The runtime defines how spans and tiles compile, also for a module that does not import it.
_RUNTIME = [name for name in _SOURCES if name.startswith(f"{_PACKAGE}.cpu.runtime")]
_CHECKSUM_BYTES = 32


@functools.cache
def _digest(module: str) -> str:
    return hashlib.sha256(_SOURCES.get(module, b"")).hexdigest()


def _imported_names(source: bytes) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
            yield str(node.module)


@functools.cache
def _imports(module: str) -> frozenset[str]:
    return frozenset(_imported_names(_SOURCES[module])) & frozenset(_SOURCES)


def _reachable(modules: set[str]) -> set[str]:
    if not modules <= _SOURCES.keys():  # Code from outside may use anything.
        return set(_SOURCES)
    found = set(_RUNTIME)
    waiting = modules.difference(_RUNTIME)
    while waiting:
        found |= waiting
        waiting = set().union(*map(_imports, waiting)) - found
    return found


def read_entry(path: Path) -> bytes | None:
    """What `write_entry` stored, or None if that is missing, damaged or out of date."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum = content[:_CHECKSUM_BYTES]
    body = content[_CHECKSUM_BYTES:]
    if hashlib.sha256(body).digest() != checksum:
        return None
    stamp, _, code = body.partition(b"\n")
    return code if all(_digest(m) == digest for m, digest in json.loads(stamp).items()) else None


def write_entry(path: Path, code: bytes, modules: Iterable[str]) -> None:
    """Store code compiled from `modules` and what they import. Another process may do so too."""
    stamp = {module: _digest(module) for module in sorted(_reachable(set(modules)))}
    body = json.dumps(stamp).encode() + b"\n" + code
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    with contextlib.suppress(OSError):  # A full disk costs a recompile, not the call.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_bytes(hashlib.sha256(body).digest() + body)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
