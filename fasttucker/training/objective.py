"""The losses and penalties of `spec.StepSettings` in torch, for autograd and for validation."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fasttucker.kernels.spec import POISSON_FLOOR, StepSettings


def batch_losses(
    model: object, settings: StepSettings, prediction: Tensor, values: Tensor
) -> Tensor:
    """Each entry's weighted loss. `values` is as `spec.Trainer` takes it."""
    target = values if values.ndim == 1 else values[:, 0]
    if callable(settings.loss):
        losses = settings.loss(prediction, target)
        if not isinstance(losses, Tensor) or losses.shape != target.shape:
            found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
            raise ValueError(
                f"loss must return a tensor of one loss for each of the {len(target)} entries, not "
                f'{found}; torch\'s losses do so with reduction="none"'
            )
    else:
        squashed = getattr(model, "sigmoid_output", False)
        losses = entry_losses(settings.loss, settings.loss_scale, prediction, target, squashed)
    return losses if values.ndim == 1 else losses * values[:, 1]


def entry_losses(
    name: str, scale: float, prediction: Tensor, target: Tensor, squashed: bool = False
) -> Tensor:
    """`squashed` says that the prediction has been through a sigmoid."""
    if name == "mse":
        return functional.mse_loss(prediction, target, reduction="none")
    if name == "mae":
        return functional.l1_loss(prediction, target, reduction="none")
    if name == "huber":
        return functional.huber_loss(prediction, target, reduction="none", delta=scale)
    if name == "cauchy":
        return ((prediction - target) / scale).square().log1p()
    if name == "quantile":
        return scale * (target - prediction).relu() + (1 - scale) * (prediction - target).relu()
    if name == "logistic" and squashed:
        return functional.binary_cross_entropy(prediction, target, reduction="none")
    if name == "logistic":
        return functional.binary_cross_entropy_with_logits(prediction, target, reduction="none")
    rate = prediction.clamp(min=POISSON_FLOOR)
    return prediction.abs() - target * (rate.log() + (prediction - rate) / POISSON_FLOOR)


def roughness(factors: Sequence[Tensor], weights: Sequence[float]) -> Tensor | float:
    pairs = zip(factors, weights, strict=True)
    return sum(w * torch.diff(factor, dim=0).square().sum() for factor, w in pairs if w)
