"""Which kernels run."""

import functools
from importlib import import_module
from types import ModuleType

import torch


@functools.cache
def backend_name(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"fasttucker has kernels for cpu and cuda devices, not for {device.type}")
    return "gpu" if device.type == "cuda" else "cpu"


@functools.cache
def _load(backend: str, name: str) -> ModuleType:
    return import_module(f"fasttucker.kernels.{backend}.{name}")


def launchers(name: str, device: torch.device) -> ModuleType:
    return _load(backend_name(device), name)
