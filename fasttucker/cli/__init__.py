"""The command line. A command loads its libraries when it runs, so that help does not wait."""

import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from fasttucker.cli.commands import app, with_flags

_INTERRUPTED = 130
_USER_ERRORS = (ValueError, TypeError, IndexError, OSError, ImportError, MemoryError)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if owns_process:
        # Imports make millions of objects and no garbage.
        gc.set_threshold(200_000)
    try:
        status = app(arguments, prog_name="fasttucker", standalone_mode=False) or 0
    except typer.TyperException as error:
        _fail(error.format_message(), error.exit_code)
    except _USER_ERRORS as error:
        _fail(str(error) or "out of memory", 1)
    if status == _INTERRUPTED and owns_process:
        # Drafts are already removed, and unloading torch and Numba takes over a second.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    if owns_process:
        gc.freeze()  # Spares the last collection.
    sys.exit(status)


def _fail(message: str, status: int) -> NoReturn:
    from fasttucker.cli.summary import printable

    print("fasttucker: error:", printable(with_flags(message)), file=sys.stderr)
    sys.exit(status)
