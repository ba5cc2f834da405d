"""Running test code in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[1]


def start(code, *arguments, cwd=ROOT, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=cwd, env=os.environ | environment, **pipes)


def output_of(process):
    try:
        out, err = process.communicate(timeout=480)
    finally:
        process.kill()
    assert process.returncode == 0, out + err
    return out.strip()
