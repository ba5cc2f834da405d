"""NumPy's and MATLAB's files."""

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fasttucker.io.atomic import atomic
from fasttucker.io.notes import decoding
from fasttucker.io.write import format_of

# MATLAB stores whole doubles as small integers, and mat_dtype makes them doubles again.
_LOADMAT = """import pickle, sys, scipy.io
pickle.dump(scipy.io.loadmat(sys.stdin.buffer, mat_dtype=True), sys.stdout.buffer)"""


def read_arrays(path: Path) -> dict[str, Any]:
    """A file's variables. The one of a .npy file is called "tensor"."""
    with decoding(format_of(path)), path.open("rb") as file:
        if format_of(path) != ".mat":
            loaded = np.load(file, allow_pickle=False)
            return {"tensor": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        # In a process of its own, because SciPy's reader crashes on some damaged files.
        command = [sys.executable, "-P", "-c", _LOADMAT]
        child = subprocess.run(command, stdin=file, capture_output=True, check=False)
        if child.returncode:
            reason = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ValueError(
                "in MATLAB, save it with -v7" if "v7.3" in reason else reason or "it is damaged"
            )
    return {name: array for name, array in pickle.loads(child.stdout).items() if name[:2] != "__"}


def write_arrays(path: Path, arrays: dict[str, Any], name: str = "") -> None:
    """A .npy file holds only the array `name`."""
    # Given a name and not a file, NumPy would add ".npz" to ".NPZ".
    with atomic(path) as draft, draft.open("wb") as file:
        if format_of(path) == ".mat":
            import scipy.io

            scipy.io.savemat(file, arrays, do_compression=True, long_field_names=True)
        elif format_of(path) == ".npy":
            np.save(file, arrays[name])
        else:
            # MATLAB's cells and structs are left out, because they would be pickled.
            plain = {key: x for key, x in arrays.items() if not np.asarray(x).dtype.hasobject}
            np.savez(file, **plain)
