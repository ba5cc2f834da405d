"""Writing files without ever leaving half of one."""

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def check_writable(path: Path) -> None:
    if path.is_dir() or (path.exists() and not path.is_file()):
        raise ValueError(f"cannot write {path}: it is not an ordinary file")
    if not path.resolve().parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not all(os.access(p, os.W_OK) for p in (path.resolve().parent, path) if p.exists()):
        raise PermissionError(f"cannot write {path}: permission denied")


class _Terminated(BaseException):
    pass


def _unwind(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not stop the cleaning up.
    raise _Terminated


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """The process still ends by the signal. A program's own handler is left alone."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    try:
        signal.signal(signal.SIGTERM, _unwind)
        yield
    finally:
        if signal.signal(signal.SIGTERM, signal.SIG_DFL) == signal.SIG_IGN:
            signal.raise_signal(signal.SIGTERM)


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path of the same name to write to, which replaces `path` if nothing is raised."""
    path = Path(path).expanduser()
    check_writable(path)
    target = path.resolve()
    with (
        _cleaning_up_on_sigterm(),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".fasttucker-") as folder,
    ):
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
