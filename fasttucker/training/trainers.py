"""Choosing between a back end's fused trainer and autograd."""

from typing import Any

import torch
from torch import Tensor, nn

from fasttucker.kernels.spec import Entries, Score, StepSettings, Trainer
from fasttucker.models import TensorModel
from fasttucker.models.base import is_intercepted
from fasttucker.models.network import NetworkModel
from fasttucker.ops import _backend
from fasttucker.training.autograd import MOMENTS, AutogradTrainer, trained_parameters

_EQUATION = ("forward", "predict", "propagated_factors", "_convolve")


def trainer_for(model: nn.Module, train: Entries, settings: StepSettings) -> Trainer:
    score = _faithful_score(model)
    if score is not None and not callable(settings.loss):
        kernels = _backend.launchers("training", score.factors[0].device)
        if kernels.can_train(score):
            trainer = kernels.FusedTrainer(score, train.indices, train.values, settings)
            if isinstance(model, NetworkModel):
                return _WithTorchsNames(trainer, trained_parameters(model, settings.sparse))
            return trainer
    return AutogradTrainer(model, train.indices, train.values, settings)


class _WithTorchsNames:
    """A network also trains on autograd, as on a GPU, and one checkpoint serves both trainers."""

    def __init__(self, trainer: Any, groups: tuple[list[Tensor], list[Tensor]]) -> None:
        self.run_epoch, self._trainer = trainer.run_epoch, trainer
        self._params = [*groups[0], *groups[1]]

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{number}": moment
            for number, param in enumerate(self._params)
            for name, moment in zip(MOMENTS, self._trainer.moments(param), strict=True)
        }


def _faithful_score(model: nn.Module) -> Score | None:
    """The model's fused score, unless a subclass, hook or parametrisation alters what it does."""
    if not isinstance(model, TensorModel) or (score := model.fused_score()) is None:
        return None
    owner = next(cls for cls in type(model).__mro__ if "fused_score" in vars(cls))
    for name in _EQUATION:
        if name in vars(model) or getattr(type(model), name, None) is not getattr(
            owner, name, None
        ):
            return None
    if is_intercepted(model):
        return None
    params, first = score.parameters, score.factors[0]
    if sorted(map(id, params)) != sorted(map(id, model.parameters())):
        return None
    plain = first.dtype in (torch.float32, torch.float64) and all(
        (p.dtype, p.device) == (first.dtype, first.device)
        and p.is_contiguous()
        and not p._backward_hooks
        for p in params
    )
    return score if plain else None
