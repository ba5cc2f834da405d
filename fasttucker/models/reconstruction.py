"""A model's tensor, or a part of it, as a dense result."""

import contextlib
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasttucker.data.observations import to_numpy

_CHUNK = 2**16  # Entries that a model without a matrix form scores at a time.


def index_grids(keys: Sequence[Any], shape: Sequence[int]) -> list[np.ndarray]:
    """Each mode's rows for `array[keys]`, in arrays that broadcast to the result's shape."""
    keys = [part for key in keys for part in _parts(key)]
    named = sum(key is not None and key is not Ellipsis for key in keys)
    if named > len(shape) or sum(key is Ellipsis for key in keys) > 1:
        raise IndexError(f"too many indices for a tensor with {len(shape)} modes")
    # NumPy puts the axes of the arrays where they stand, or first if other keys part them.
    places = [at for at, key in enumerate(keys) if isinstance(key, _Picks)]
    are_adjacent = not places or places[-1] - places[0] < len(places)
    rest = next((at for at, key in enumerate(keys) if key is Ellipsis), len(keys))
    keys[rest : rest + 1] = [slice(None)] * (len(shape) - named)
    try:
        depth = len(np.broadcast_shapes(*(k.rows.shape for k in keys if isinstance(k, _Picks))))
    except ValueError as error:
        raise IndexError(f"the index arrays do not broadcast together: {error}") from None
    is_picked = [isinstance(key, _Picks) for key in keys]
    first = is_picked.index(True) if places and are_adjacent else 0
    axes = depth + is_picked.count(False)
    grids: list[np.ndarray] = []
    for at, key in enumerate(keys):
        if key is None:
            continue
        mode = len(grids)
        if isinstance(key, slice):
            rows = np.arange(*key.indices(shape[mode]))
            end = is_picked[: at + 1].count(False) + depth * (at >= first)
        else:
            rows = key.within(mode, shape[mode])
            end = first + depth
        grids.append(rows.reshape((1,) * (end - rows.ndim) + rows.shape + (1,) * (axes - end)))
    return grids


class _Picks:
    """Whole numbers that pick rows. `size` is that of the mask they came from, if any."""

    def __init__(self, rows: np.ndarray, size: int | None = None) -> None:
        self.rows = rows
        self._size = size

    def within(self, mode: int, size: int) -> np.ndarray:
        if self._size not in (None, size):
            raise IndexError(f"the mask of mode {mode} has {self._size} rows, not {size}")
        outside = self.rows[(self.rows < -size) | (self.rows >= size)]
        if outside.size:
            raise IndexError(
                f"index {outside[0]} is out of range for mode {mode}, which has {size} rows"
            )
        return np.asarray(self.rows.astype(np.int64) % size)


def _parts(key: Any) -> list[Any]:
    """A mask stands for an array of rows for each of its axes."""
    if key is None or key is Ellipsis or isinstance(key, slice):
        return [key]
    array = to_numpy(key)
    if array.dtype == bool and array.ndim:
        return list(map(_Picks, array.nonzero(), array.shape))
    if array.size and array.dtype.kind not in "iu":
        raise IndexError(f"an index is whole numbers, a slice, a mask, None or ..., not {key!r}")
    return [_Picks(array)]


def check_room(shape: Sequence[int], entry_bytes: int, device: torch.device) -> None:
    """Linux grants too large an allocation, and ends the process once that is written to."""
    memory = math.inf
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with contextlib.suppress(OSError, ValueError):  # A container may have less.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    needed = math.prod(shape) * entry_bytes
    if needed > min(memory / 2, 2**62):
        raise ValueError(
            f"a result of shape {tuple(shape)} needs {needed / 1e9:,.1f} GB, over half of the "
            "memory; ask for a slice, or call the model on the entries that you need"
        )


def broadcast_shape(grids: Sequence[Any]) -> tuple[int, ...]:
    """Unlike NumPy's, this takes sizes whose product overflows."""
    return tuple(min(sizes) and max(sizes) for sizes in zip(*(g.shape for g in grids), strict=True))


def from_block(block: Tensor, grids: Sequence[Tensor]) -> Tensor:
    """Rearrange the block of all the grids' rows, if no two grids vary along one axis."""
    axes = [(axis, size) for grid in grids for axis, size in enumerate(grid.shape) if size > 1]
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return block.reshape([size for _, size in axes]).permute(order).reshape(broadcast_shape(grids))


def by_entries(model: Callable[..., Tensor], grids: Sequence[Tensor]) -> Tensor:
    """Call the model on bounded parts of the grids."""
    shape = broadcast_shape(grids)
    if math.prod(shape) <= _CHUNK:
        return model(
            torch.stack([grid.expand(shape) for grid in grids], -1).view(-1, len(grids))
        ).view(shape)
    axis = max(range(len(shape)), key=shape.__getitem__)
    step = max(1, _CHUNK * shape[axis] // math.prod(shape))
    parts = []
    for start in range(0, shape[axis], step):
        size = min(step, shape[axis] - start)
        own = [grid if grid.shape[axis] == 1 else grid.narrow(axis, start, size) for grid in grids]
        parts.append(by_entries(model, own))
    return torch.cat(parts, axis)
