"""The command line. Only `tasks` loads torch and pandas, so that help does not wait for them."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from fasttucker.cli.commands import app

_INTERRUPTED = 130
_USER_ERRORS = (ValueError, TypeError, IndexError, OSError, ImportError, MemoryError)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    owns_process = arguments is None
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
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
    sys.exit(status)


def _fail(message: str, status: int) -> NoReturn:
    from fasttucker.cli.summary import printable, with_flags

    print("fasttucker: error:", printable(with_flags(message)), file=sys.stderr)
    sys.exit(status)
