"""Model files: one safetensors file, as docs/model-files.md describes. Loading runs no code."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from fasttucker.completion.labelling import labelled_report
from fasttucker.completion.networks import resolve_device
from fasttucker.completion.options import Options
from fasttucker.completion.pipeline import Pipeline
from fasttucker.completion.state import decode, encode
from fasttucker.io.atomic import atomic
from fasttucker.io.labels.axes import Axis
from fasttucker.io.read import naming

FORMAT, VERSION = "fasttucker", "1"
Arrays = dict[str, np.ndarray]


class Fitted(NamedTuple):
    """A model, its labels, and a summary of the data that it was fitted to."""

    pipeline: Pipeline
    axes: tuple[Axis, ...]
    summary: dict[str, Any]


def save_model(path: Path, fitted: Fitted, options: Options) -> None:
    pipeline, arrays = fitted.pipeline.state()
    axes = []
    for mode, axis in enumerate(fitted.axes):
        axes.append(replace(axis, given=None).state())
        arrays[f"labels.{mode}"] = axes[-1].pop("labels")
    # Neither says anything about the model, and a path is private.
    settings = encode(vars(replace(options, device=None, checkpoint=None)), "options", arrays)
    content = {"pipeline": pipeline, "axes": axes, "data": fitted.summary, "options": settings}
    write_model(path, content, arrays)


def load_model(path: Path, device: Any) -> tuple[Fitted, Options]:
    resolve_device(device)
    with naming(path):
        content, arrays = read_model(path)
        try:
            pipeline = Pipeline.from_state(content["pipeline"], arrays, device)
            axes = [
                Axis.from_state(meta | {"labels": arrays[f"labels.{m}"]})
                for m, meta in enumerate(content["axes"])
            ]
            if tuple(map(len, axes)) != pipeline.shape or not str.strip(content["data"]["value"]):
                raise ValueError("the saved model is damaged: its labels do not fit it")
            labelled_report(pipeline.report, axes, content["data"])
            options = Options(**decode(content["options"], arrays, None))
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"the saved model is damaged: {error!r}") from error
    return Fitted(pipeline, tuple(axes), content["data"]), options


def write_model(path: Path, content: dict[str, Any], arrays: Arrays) -> None:
    text = json.dumps(content, default=_plain)
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"format": FORMAT, "version": VERSION, "content": text}
    with atomic(path) as draft:
        draft.write_bytes(
            safetensors.numpy.save(arrays, metadata | {"sha256": _digest(text, arrays)})
        )


def read_model(path: Path) -> tuple[dict[str, Any], Arrays]:
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise ValueError("not a fasttucker model")
            if (version := metadata.get("version")) != VERSION:
                raise ValueError(
                    f"its format is version {version}; this fasttucker reads {VERSION}"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError:
        raise ValueError("not a fasttucker model, or cut short") from None
    text = metadata.get("content", "")
    if _digest(text, arrays) != metadata.get("sha256"):
        raise ValueError("the model is damaged: its checksum does not match")
    return json.loads(text), arrays


def _plain(item: Any) -> Any:
    """Options may hold NumPy numbers, ranges and sets."""
    return item.tolist() if hasattr(item, "tolist") else list(item)


def _digest(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
