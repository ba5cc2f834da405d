"""The losses and penalties of `spec.StepSettings` in torch, for autograd and for validation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fasttucker.kernels.spec import POISSON_FLOOR


def entry_losses(name: str, scale: float, prediction: Tensor, target: Tensor) -> Tensor:
    if name == "mse":
        return functional.mse_loss(prediction, target, reduction="none")
    if name == "mae":
        return functional.l1_loss(prediction, target, reduction="none")
    if name == "huber":
        return functional.huber_loss(prediction, target, reduction="none", delta=scale)
    if name == "cauchy":
        return ((prediction - target) / scale).square().log1p()
    rate = prediction.clamp(min=POISSON_FLOOR)
    return prediction.abs() - target * (rate.log() + (prediction - rate) / POISSON_FLOOR)


def roughness(factors: Sequence[Tensor], weights: Sequence[float]) -> Tensor | float:
    pairs = zip(factors, weights, strict=True)
    return sum(w * torch.diff(factor, dim=0).square().sum() for factor, w in pairs if w)
