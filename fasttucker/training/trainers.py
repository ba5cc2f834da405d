"""Choosing between a back end's fused trainer and autograd."""

from typing import Any

from torch import Tensor, nn

from fasttucker.kernels.spec import Entries, Score, StepSettings, Trainer
from fasttucker.models import TensorModel
from fasttucker.models.network import NetworkModel
from fasttucker.models.overrides import is_altered
from fasttucker.ops import _backend
from fasttucker.ops._checks import FULL_PRECISION, are_addressable
from fasttucker.training.autograd import MOMENTS, AutogradTrainer, trained_parameters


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
    """A network may also train on autograd, and one checkpoint serves both trainers."""

    def __init__(self, trainer: Any, groups: tuple[list[Tensor], list[Tensor]]) -> None:
        self.run_epoch = trainer.run_epoch
        self._trainer = trainer
        self._params = [*groups[0], *groups[1]]

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{number}": moment
            for number, param in enumerate(self._params)
            for name, moment in zip(MOMENTS, self._trainer.moments(param), strict=True)
        }


def _faithful_score(model: nn.Module) -> Score | None:
    """The model's fused score, unless a subclass, hook or parametrisation alters what it does."""
    if not isinstance(model, TensorModel) or is_altered(model):
        return None
    score = model.fused_score()
    if score is None or score.sigmoid != model.sigmoid_output:
        return None
    params = score.parameters
    first = params[0]
    is_plain = (
        sorted(map(id, params)) == sorted(map(id, model.parameters()))
        and first.dtype in FULL_PRECISION
        and all((p.dtype, p.device) == (first.dtype, first.device) for p in params)
        and are_addressable(*params)
        and all(p.is_contiguous() for p in params)
        and all(factor.ndim == 2 and factor.numel() for factor in score.factors)
        and not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in params)
    )
    return score if is_plain else None
