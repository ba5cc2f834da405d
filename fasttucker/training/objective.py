"""The losses and penalties of `spec.StepSettings` in torch, for autograd and for validation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fasttucker.checks import check_choice
from fasttucker.kernels.spec import LOSSES, POISSON_FLOOR, StepSettings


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


def _poisson(prediction: Tensor, target: Tensor, _: float) -> Tensor:
    rate = prediction.clamp(min=POISSON_FLOOR)
    return prediction.abs() - target * (rate.log() + (prediction - rate) / POISSON_FLOOR)


# Of (prediction, target, scale), for each of `LOSSES`.
_FORMULAS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "mse": lambda p, y, _: functional.mse_loss(p, y, reduction="none"),
    "mae": lambda p, y, _: functional.l1_loss(p, y, reduction="none"),
    "huber": lambda p, y, s: functional.huber_loss(p, y, reduction="none", delta=s),
    "cauchy": lambda p, y, s: ((p - y) / s).square().log1p(),
    "poisson": _poisson,
    "logistic": lambda p, y, _: functional.binary_cross_entropy_with_logits(p, y, reduction="none"),
    "quantile": lambda p, y, s: s * (y - p).relu() + (1 - s) * (p - y).relu(),
}


def entry_losses(
    name: str, scale: float, prediction: Tensor, target: Tensor, squashed: bool = False
) -> Tensor:
    """`squashed` says that the prediction has been through a sigmoid."""
    check_choice("loss", name, LOSSES)
    if name == "logistic" and squashed:  # A saturated sigmoid cannot be undone.
        return functional.binary_cross_entropy(prediction, target, reduction="none")
    return _FORMULAS[name](prediction, target, scale)


def roughness(factors: Sequence[Tensor], weights: Sequence[float]) -> Tensor | float:
    pairs = zip(factors, weights, strict=True)
    return sum(w * torch.diff(factor, dim=0).square().sum() for factor, w in pairs if w)
