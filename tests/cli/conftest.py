from pathlib import Path
from typing import NamedTuple

import pytest

from fasttucker.cli import main
from tests.io.forms import CLEAN


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds in.csv."""
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(CLEAN)

    def run(command, fails=False):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        result = Result(stop.value.code, *capsys.readouterr())
        assert fails or (result.status, result.err) == (0, "")
        return result

    return run
