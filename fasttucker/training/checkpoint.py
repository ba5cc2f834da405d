"""Checkpoints from which a fit resumes to the same bits."""

import dataclasses
import json
import os
import time
import zlib
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
from torch import Tensor

from fasttucker.io.atomic import atomic
from fasttucker.kernels.spec import Entries, StepSettings
from fasttucker.training.history import History

Groups = dict[str, dict[str, Tensor]]


def _checksum(data: Entries | None) -> int | None:
    if data is None:
        return None
    indices, values = (np.ascontiguousarray(array).data for array in (data.indices, data.values))
    return zlib.crc32(values, zlib.crc32(indices))


def _name_of(loss: object) -> str:
    return getattr(loss, "__qualname__", type(loss).__qualname__)


class Checkpoint:
    """One safetensors file of named groups of tensors, tied to one fit's data and settings."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        interval: float,
        model: str,
        settings: StepSettings,
        train: Entries,
        valid: Entries | None,
    ) -> None:
        self._path = Path(path)
        self._interval = interval
        self._saved_at = time.monotonic()
        if not self._path.parent.is_dir():
            raise ValueError(f"the checkpoint's folder {self._path.parent} does not exist")
        identity = {"model": model, "train": _checksum(train), "valid": _checksum(valid)}
        self._identity = json.loads(json.dumps(identity | vars(settings), default=_name_of))

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._interval

    def save(self, groups: Groups, history: History) -> None:
        tensors = {
            name: tensor.cpu().contiguous().clone() for name, tensor in _flat(groups).items()
        }
        record = {"identity": self._identity, "history": dataclasses.asdict(history)}
        with atomic(self._path) as temporary:
            safetensors.torch.save_file(tensors, temporary, {"checkpoint": json.dumps(record)})
        self._saved_at = time.monotonic()

    def restore(self, groups: Groups) -> History | None:
        """Copy any saved tensors into `groups`. A wrong file changes nothing."""
        if not self._path.exists():
            return None
        try:
            with safetensors.safe_open(self._path, "pt") as file:
                record = json.loads(file.metadata()["checkpoint"])
            identity = dict(record["identity"])
            history = History(**record["history"])
            saved = safetensors.torch.load_file(self._path)
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self._path} is not a fasttucker checkpoint") from error
        live = _flat(groups)
        changed = [key for key, value in self._identity.items() if identity.get(key) != value]
        if _kinds(saved) != _kinds(live):
            changed.append("parameter shapes, dtypes or device")
        if changed:
            raise ValueError(
                f"{self._path} belongs to a fit with other {', '.join(changed)}; "
                "delete it or name another file to start afresh"
            )
        for name, tensor in live.items():
            tensor.copy_(saved[name])
        return history


def _flat(groups: Groups) -> dict[str, Tensor]:
    return {f"{group}/{name}": x for group, items in groups.items() for name, x in items.items()}


def _kinds(tensors: dict[str, Tensor]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
