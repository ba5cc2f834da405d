"""Model files: one safetensors file, as docs/model-files.md describes. Loading runs no code."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from fasttucker.completion.persistence.codec import State
from fasttucker.completion.persistence.migrations import MIGRATIONS
from fasttucker.io.atomic import atomic

FORMAT = "fasttucker"
VERSION = len(MIGRATIONS) + 1
_READABLE = [str(version) for version in range(1, VERSION + 1)]
Arrays = dict[str, np.ndarray]


def write_model(path: Path, state: State) -> None:
    arrays: Arrays = {}
    text = json.dumps(_without_arrays(state, "", arrays))
    metadata = {"format": FORMAT, "version": str(VERSION), "content": text}
    with atomic(path) as draft:
        draft.write_bytes(
            safetensors.numpy.save(arrays, metadata | {"sha256": _digest(text, arrays)})
        )


def read_model(path: Path) -> State:
    """The file's state, brought up to the current version."""
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("not a fasttucker model")
            if (version := metadata.get("version", "")) not in _READABLE:
                raise ValueError(
                    f"its format is version {version}; this fasttucker reads up to {VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        raise ValueError("not a fasttucker model, or cut short") from None
    text = metadata.get("content", "")
    if _digest(text, arrays) != metadata.get("sha256"):
        raise ValueError("the model is damaged: its checksum does not match")
    state = json.loads(text, object_hook=lambda part: _array_or_part(part, arrays))
    for migrate in MIGRATIONS[int(version) - 1 :]:
        state = migrate(state, arrays)
    return state


def _without_arrays(part: Any, path: str, arrays: Arrays) -> Any:
    """JSON for `part`, whose arrays go into `arrays` under their paths."""
    if isinstance(part, np.ndarray):
        arrays[path[1:]] = np.asarray(part, order="C")
        return {"type": "array", "name": path[1:]}
    if isinstance(part, dict):
        return {key: _without_arrays(x, f"{path}.{key}", arrays) for key, x in part.items()}
    if isinstance(part, list | tuple):
        return [_without_arrays(x, f"{path}.{at}", arrays) for at, x in enumerate(part)]
    return part.item() if isinstance(part, np.generic) else part


def _array_or_part(part: dict[str, Any], arrays: Arrays) -> Any:
    if part.get("type") != "array":
        return part
    array = np.require(arrays[part["name"]], requirements=("C", "W"))
    # A bound may be infinite, and a row may lack its features.
    is_bound = part["name"].endswith((".low", ".high"))
    is_wrong = np.isnan(array) if is_bound else ~np.isfinite(array)
    if is_wrong.any() and ".metadata.features." not in part["name"]:
        raise ValueError(f"the saved model is damaged: {part['name']} is not finite")
    return array


def _digest(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
