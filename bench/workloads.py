"""Generated tensors, and real ones from the folder that FASTTUCKER_DATA names."""

import functools
import os
from pathlib import Path

import numpy as np

import fasttucker as ft

TAXI = (30, 30, 1464)
CHUNK = 2**22


def draw_indices(shape, count, zipf=False, seed=0, out=None):
    """Uniform rows, or rows whose share falls as 1 / popularity rank, in random order."""
    rng = np.random.default_rng(seed)
    out = np.empty((count, len(shape)), np.int32) if out is None else out
    for mode, size in enumerate(shape):
        labels = rng.permutation(size)
        for first in range(0, count, CHUNK):
            draws = rng.random(min(CHUNK, count - first))
            rows = (size + 1.0) ** draws - 1 if zipf else draws * size
            out[first : first + CHUNK, mode] = labels[rows.astype(np.int64)]
    return out


@functools.lru_cache(maxsize=1)
def generated(shape, count, zipf=False):
    """A rank-2 pattern in (0, 1) with noise. Coordinates may repeat."""
    indices, rng = draw_indices(shape, count, zipf), np.random.default_rng(1)
    rows = [rng.normal(1, 0.5, (size, 2))[indices[:, mode]] for mode, size in enumerate(shape)]
    scores = functools.reduce(np.multiply, rows) @ [1, -1] + rng.normal(0, 0.2, count)
    values = (0.5 + 0.5 * np.tanh(scores / 2)).astype(np.float32)
    return ft.Observations(indices, values, shape, assume_unique=True)


def real_or_generated(name, shape, count):
    """The data, with real values scaled to [0, 1], and a label that says which it is."""
    path = Path(os.environ.get("FASTTUCKER_DATA", os.devnull), f"{name}.npz")
    if not path.is_file():
        return lambda: generated(shape, count, zipf=True), f"generated like {name}"

    def load():
        data = ft.read(path)
        return data.with_values(data.values / data.values.max())

    return load, name
