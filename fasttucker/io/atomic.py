"""Writing files without ever leaving half of one."""

import os
import shutil
import tempfile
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


@contextmanager
def atomic(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path of the same name to write to, which replaces `path` if nothing is raised."""
    path = Path(path).expanduser()
    check_writable(path)
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fasttucker-") as folder:
        draft = Path(folder, path.name)
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
