"""Choosing between a back end's fused trainer and autograd."""

import torch
from torch import nn

from fasttucker.kernels.spec import Entries, Score, StepSettings, Trainer
from fasttucker.models import TensorModel
from fasttucker.ops import _backend
from fasttucker.training.autograd import AutogradTrainer

_EQUATION = ("forward", "predict", "propagated_factors", "_convolve")


def trainer_for(model: nn.Module, train: Entries, settings: StepSettings) -> Trainer:
    score = _faithful_score(model)
    if score is not None and not callable(settings.loss):
        kernels = _backend.launchers("training", score.factors[0].device)
        if score.family in kernels.FAMILIES:
            return kernels.FusedTrainer(score, train.indices, train.values, settings)
    return AutogradTrainer(model, train.indices, train.values, settings)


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
    if model._forward_hooks or model._forward_pre_hooks or model._backward_hooks:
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
    return score if plain and score.has_consistent_shapes() else None
