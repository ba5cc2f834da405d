"""Fitting some rows of a trained model, and nothing else.

With all else fixed, each row is a small problem of its own: its entries' loss, plus a Gaussian
prior that the other rows of its mode give. Gauss-Newton steps solve these side by side. The model's
fused ops give the slopes, from a table with one row for each entry.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasttucker.checks import check_level
from fasttucker.data.observations import Observations, to_numpy
from fasttucker.kernels.spec import LOSSES, Entries, Loss, StepSettings
from fasttucker.models import TGL, TensorModel
from fasttucker.models.base import sample_rows
from fasttucker.models.overrides import overrides
from fasttucker.ops import cp_dot
from fasttucker.training import checks
from fasttucker.training.objective import batch_losses
from fasttucker.training.prediction import in_mode
from fasttucker.training.row_priors import Chain, Independent
from fasttucker.training.row_solver import Linearised, solve_rows

_ROUNDS = 4  # Over the modes, when an entry has rows to fit in several.


def fold_in(
    model: TensorModel,
    data: Observations,
    rows: Mapping[int, Any] | None = None,
    *,
    noise: float | None = None,
    ordered: Collection[int] = (),
    like: TensorModel | None = None,
    loss: Loss = "mse",
    weights: Any = None,
    loss_scale: float = 1.0,
    quantile: float = 0.5,
) -> None:
    """Fit some rows of `model` to `data`, and leave every other parameter as it is.

    A row stays near its present value unless its entries show otherwise.

    Args:
        rows: {mode: row numbers}. None grows the model to the data's shape, and fits the new rows.
        noise: the model's mean squared error on held-out entries. It tells how far to trust a
            few entries. Many entries show it themselves.
        ordered: modes, such as time, in which a row stays near its neighbours instead.
        like: the model whose rows show how rows vary, if this one holds only a few of them.
        loss, weights, loss_scale, quantile: as for `fit`.
    """
    if not isinstance(model, TensorModel):
        raise TypeError(f"model must be one of fasttucker's, not {type(model).__name__}")
    if isinstance(model, TGL) and overrides(model):
        raise TypeError("fold_in needs TGL's own equation, which this subclass replaces")
    check_level("quantile", quantile)
    if noise is not None and not 0 <= noise < math.inf:
        raise ValueError(f"noise must be non-negative and finite, not {noise}")
    scale = float(quantile if loss == "quantile" else loss_scale)
    settings = StepSettings(1, 1.0, 0.0, loss, scale, (), False, False, 0)
    checks.check_loss(settings)
    checks.check_data(model, data, "data", loss, may_grow=rows is None)
    entries = checks.with_weights(data, weights, "weights")
    chained = {checks.mode_number("ordered", mode, len(model.shape)) for mode in ordered}
    if rows is None:
        sizes = enumerate(zip(model.shape, data.shape, strict=True))
        rows = {mode: model.grow(mode, new - old) for mode, (old, new) in sizes if new > old}
    named = _checked_rows(rows, model.shape)
    uses = {mode: np.isin(data.indices[:, mode], own) for mode, own in named.items()}
    # The mode whose rows have the most entries each goes first, as it needs the others least.
    modes = sorted((m for m in uses if uses[m].any()), key=lambda m: len(named[m]) / uses[m].sum())
    with in_mode(model, training=False), torch.inference_mode(False):
        problems = []
        for mode in modes:
            own = Entries(data.indices[uses[mode]], entries.values[uses[mode]])
            # An ordered row without entries still links its neighbours.
            numbers = np.unique(named[mode] if mode in chained else own.indices[:, mode])
            prior = _prior(model, like, mode, numbers, named[mode], mode in chained)
            problems.append((_Rows(model, mode, numbers, own, settings), prior))
        coupled = len(modes) > 1 and np.sum(list(uses.values()), axis=0).max() > 1
        for problem, prior in problems * (_ROUNDS if coupled else 1):
            problem.solve(prior, noise)


def _checked_rows(rows: Mapping[int, Any], shape: tuple[int, ...]) -> dict[int, np.ndarray]:
    named = {}
    for mode, numbers in rows.items():
        mode = checks.mode_number("rows", mode, len(shape))
        own = to_numpy(numbers).ravel()
        if own.size and own.dtype.kind not in "iu":
            raise TypeError(f"the rows of mode {mode} must be whole numbers, not {own.dtype}")
        if own.size and not 0 <= own.min() <= own.max() < shape[mode]:
            raise IndexError(f"mode {mode} has {shape[mode]} rows; `model.grow` adds more")
        named[mode] = own.astype(np.int64)
    return named


def _prior(
    model: TensorModel,
    like: TensorModel | None,
    mode: int,
    numbers: np.ndarray,
    named: np.ndarray,
    is_ordered: bool,
) -> Independent | Chain:
    tables = peers = [table.detach() for table in model.row_tables()[mode]]
    if isinstance(model, TGL):
        picks = torch.as_tensor(numbers, dtype=torch.int64, device=tables[0].device)
        tables = peers = [model.unlink(mode, picks)]
    elif like is not None:
        peers = [table.detach() for table in like.row_tables()[mode]]
        named = named[:0]
    spread = sample_rows(len(peers[0]))
    size = model.shape[mode]
    others = spread[~np.isin(spread, named)]
    later = others[(others > 0) & ~np.isin(others - 1, named)] if is_ordered else others[:0]
    if len(later) > sum(table.shape[1] for table in tables):
        before, after = (_gathered(tables, (numbers + step) % size) for step in (-1, 1))
        pairs = np.hstack([_gathered(peers, later - 1), _gathered(peers, later)])
        return Chain(numbers, size, before, after, pairs)
    spread = others if len(others) > 1 else spread
    return Independent(_gathered(tables, numbers), _gathered(peers, spread))


class _Rows:
    """The rows to fit in one mode, each as one vector across the mode's tables."""

    def __init__(
        self, model: TensorModel, mode: int, numbers: Any, entries: Entries, settings: StepSettings
    ) -> None:
        self._model = model
        self._mode = mode
        self._settings = settings
        self._tables = [table.detach() for table in model.row_tables()[mode]]
        first = self._tables[0]
        order = np.argsort(entries.indices[:, mode], kind="stable")
        indices = entries.indices[order]
        self._counts = np.diff(np.searchsorted(indices[:, mode], numbers, "right"), prepend=0)
        indices[:, mode] = np.arange(len(indices))
        self._rows = torch.as_tensor(numbers, dtype=torch.int64, device=first.device)
        self._indices = torch.as_tensor(indices, device=first.device)
        dtype = torch.promote_types(first.dtype, torch.float32)
        self._values = torch.as_tensor(entries.values[order], dtype=dtype, device=first.device)

    def solve(self, prior: Independent | Chain, noise: float | None) -> None:
        predict = _with_a_row_for_each_entry(self._model, self._mode, self._indices)
        linearise = functools.partial(self._linearised, predict)
        start = _gathered(self._tables, self._rows)
        rows = solve_rows(linearise, start, self._counts, prior, noise)
        rows = np.abs(rows) if getattr(self._model, "nonnegative", False) else rows
        for table, part in zip(self._tables, self._split(torch.from_numpy(rows)), strict=True):
            table[self._rows] = part.to(table)

    def _split(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split([table.shape[1] for table in self._tables], dim=1)

    @torch.enable_grad()
    def _linearised(self, predict: Callable[..., Tensor], rows: np.ndarray) -> Linearised:
        model = self._model
        settings = self._settings
        values = self._values
        each = torch.from_numpy(rows.repeat(self._counts, axis=0)).to(self._tables[0])
        tables = [part.contiguous().requires_grad_() for part in self._split(each)]
        prediction = predict(*tables).to(values.dtype)
        slopes = torch.autograd.grad(prediction, tables, torch.ones_like(prediction))
        prediction = prediction.detach().requires_grad_()
        losses = batch_losses(model, settings, prediction, values)
        (pull,) = torch.autograd.grad(losses.sum(), prediction)
        prediction = prediction.detach()
        targets = values.reshape(len(values), -1)[:, 0]
        errors = prediction - targets
        if LOSSES[settings.loss].takes_logits and not model.sigmoid_output:
            chance = prediction.sigmoid()
            errors = (chance - targets) / (chance * (1 - chance)).clamp(min=1e-6)
        parts = losses.detach(), pull, errors, torch.cat([x.to_dense() for x in slopes], dim=1)
        return Linearised(*(x.to("cpu", torch.float64).numpy() for x in parts))


def _gathered(tables: list[Tensor], rows: Any) -> np.ndarray:
    return torch.cat([table[rows] for table in tables], dim=1).to("cpu", torch.float64).numpy()


def _with_a_row_for_each_entry(model: TensorModel, mode: int, indices: Tensor) -> Any:
    """The model's predictions as a function of the mode's tables, with all else frozen."""
    if isinstance(model, TGL):
        with torch.no_grad():
            factors = model.propagated_factors()

        def predict_unlinked(h: Tensor) -> Tensor:
            *hidden, last = model.weights[mode].detach()
            for weight in hidden:
                h = (h @ weight).relu()
            return cp_dot([*factors[:mode], h @ last, *factors[mode + 1 :]], indices)

        return predict_unlinked
    names = {param: name for name, param in model.named_parameters()}
    frozen = {name: param.detach() for param, name in names.items()}
    own = [names[table] for table in model.row_tables()[mode]]
    return lambda *tables: torch.func.functional_call(
        model, frozen | dict(zip(own, tables, strict=True)), (indices,), tie_weights=False
    )
