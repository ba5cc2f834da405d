"""Writing files without ever leaving half of one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from signal import SIG_DFL, SIG_IGN, SIGTERM, getsignal, raise_signal, signal
from tempfile import TemporaryDirectory
from threading import current_thread, main_thread


def check_writable(path: Path) -> None:
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not an ordinary file")
    if not folder.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not all(os.access(own, os.W_OK) for own in (folder, path) if own.exists()):
        raise PermissionError(f"cannot write {path}: permission denied")


def _unwind(*_: object) -> None:
    signal(SIGTERM, SIG_IGN)  # A second one must not stop the cleaning up.
    raise SystemExit


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path of the same name to write to, which replaces `path` if nothing is raised."""
    path = Path(path).expanduser()
    check_writable(path)
    target = path.resolve()
    # SIGTERM still ends the process, after cleaning up. A program's own handler is left alone.
    if handles := current_thread() is main_thread() and getsignal(SIGTERM) == SIG_DFL:
        signal(SIGTERM, _unwind)
    try:
        with TemporaryDirectory(dir=target.parent, prefix=".fasttucker-") as folder:
            yield (draft := Path(folder, path.name))
            with draft.open("rb+") as file:
                os.fsync(file)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    finally:
        if handles and signal(SIGTERM, SIG_DFL) == SIG_IGN:
            raise_signal(SIGTERM)
