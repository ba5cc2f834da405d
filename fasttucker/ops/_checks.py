"""Argument checks that the ops share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttucker.checks import MAX_MODE_SIZE, check_order
from fasttucker.ops import _backend

MAX_CORE_SIZE = 2**20
_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (torch.float32, torch.float64, *_HALVES)
_INTEGERS = (torch.int32, torch.int64)


def check_core_size(size: int) -> None:
    if not 1 <= size <= MAX_CORE_SIZE:
        raise ValueError(f"the core must have 1 to {MAX_CORE_SIZE:,} elements, not {size:,}")


def check_indices(indices: Tensor, order: int) -> None:
    if not isinstance(indices, Tensor):
        raise TypeError(f"indices must be a tensor, not {type(indices).__name__}")
    if indices.dtype not in _INTEGERS:
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    if indices.ndim != 2 or indices.shape[1] != order:
        raise ValueError(f"indices must have shape (n, {order}), not {tuple(indices.shape)}")


def factor_ranks(factors: Sequence[Tensor], indices: Tensor | None) -> tuple[int, ...]:
    """The factors' widths, once they and the indices are known to fit together."""
    check_order(len(factors))
    ranks = []
    for mode, factor in enumerate(factors):
        if not isinstance(factor, Tensor):
            raise TypeError(f"factor {mode} must be a tensor, not {type(factor).__name__}")
        shape = factor.shape
        if len(shape) != 2 or shape[0] > MAX_MODE_SIZE or shape[1] < 1:
            raise ValueError(
                f"factor {mode} must be a matrix with under 2³¹ rows and at least one column, "
                f"but has shape {tuple(shape)}"
            )
        if indices is None and shape[0] != factors[0].shape[0]:
            raise ValueError(
                f"without indices every factor holds one row per sample, but factor {mode} has "
                f"{shape[0]} rows and factor 0 has {factors[0].shape[0]}"
            )
        ranks.append(shape[1])
    if indices is not None:
        check_indices(indices, len(factors))
        if indices.device != factors[0].device:
            raise ValueError(f"indices are on {indices.device} but factors on {factors[0].device}")
    return tuple(ranks)


def kernel_inputs(tensors: Sequence[Tensor], names: str) -> tuple[list[Tensor], torch.dtype]:
    """The tensors in one dtype that their back end takes, and the dtype of the result.

    Under autocast, half precision runs as float32, as torch's own reductions do.
    """
    dtype, device = tensors[0].dtype, tensors[0].device
    mixed = False
    for tensor in tensors:
        if tensor.device != device:
            raise ValueError(f"{names} must be on one device, not {device} and {tensor.device}")
        mixed = mixed or tensor.dtype != dtype
    if not mixed and dtype in (torch.float32, torch.float64):
        return list(tensors), dtype
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        tensors = [tensor.float() if tensor.dtype in _HALVES else tensor for tensor in tensors]
        dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{names} must be floating point, not {tensor.dtype}")
        if tensor.dtype != dtype:
            raise TypeError(f"{names} must have one dtype, not {dtype} and {tensor.dtype}")
    if dtype in _HALVES and _backend.backend_name(device) == "cpu":
        return [tensor.float() for tensor in tensors], dtype
    return list(tensors), dtype
