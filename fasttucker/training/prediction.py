"""Predicting with any module, without gradients and in bounded memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fasttucker.models import CP, TGL, KaBiN
from fasttucker.training.autograd import as_function

_CHUNK = 2**13  # Keeps a plain-torch model's activations in the cache.
_FUSED_CHUNK = 2**24  # The kernels keep nothing per entry, but must return to see Ctrl-C.


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def prepared_indices(model: nn.Module, indices: Any) -> Tensor:
    """NumPy or torch indices on the model's device."""
    if not isinstance(indices, Tensor):
        indices = np.require(indices, requirements=("C", "W"))
    return torch.as_tensor(indices, device=next(model.parameters()).device)


@torch.no_grad()
def predict(model: nn.Module, indices: Any) -> Tensor:
    """The model's (n,) predictions in evaluation mode, on its device."""
    indices, call = prepared_indices(model, indices), as_function(model)
    fused = type(model).predict in _FUSED if isinstance(model, KaBiN | CP | TGL) else False
    size = _FUSED_CHUNK if fused and not model.sparse else _CHUNK
    # Our models behave the same in both modes, and switching costs as much as a small batch.
    is_ours = type(model).__module__.startswith("fasttucker.")
    with contextlib.nullcontext() if is_ours else in_mode(model, training=False):
        if len(indices) <= size:
            return call(indices)
        return torch.cat([call(chunk) for chunk in indices.split(size)])


_FUSED = (KaBiN.predict, CP.predict, TGL.predict)
