"""Training any module with torch's autograd and optimisers, where there is no fused step."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fasttucker.kernels.cpu.train.shuffle import Shuffler
from fasttucker.kernels.spec import StepSettings
from fasttucker.models import TGL, TensorModel
from fasttucker.training.objective import batch_losses, roughness

MOMENTS = ("exp_avg", "exp_avg_sq")


def as_function(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Indices to (n,) values, whether the module takes `(indices)` or `(i, j, k)`."""
    if isinstance(model, TensorModel):
        return model
    arguments = inspect.signature(model.forward).parameters.values()
    required = sum(a.kind <= a.POSITIONAL_OR_KEYWORD and a.default is a.empty for a in arguments)

    def call(indices: Tensor) -> Tensor:
        values = model(*indices.long().unbind(1)) if required > 1 else model(indices.long())
        if values.numel() != len(indices):
            raise ValueError(
                f"the model gave shape {tuple(values.shape)} for {len(indices)} entries"
            )
        return values.reshape(-1)

    return call


class AutogradTrainer:
    """See `spec.Trainer`. It sees the same batches as the fused CPU trainer."""

    def __init__(
        self, model: nn.Module, indices: np.ndarray, values: np.ndarray, settings: StepSettings
    ) -> None:
        self._model = model
        self._call = as_function(model)
        self._settings = settings
        self._count = len(values)
        self._dense, self._sparse = trained_parameters(model, settings.sparse)
        trained = self._dense + self._sparse
        self._optimizers: list[torch.optim.Optimizer] = []
        if self._dense:
            decay = 2 * settings.l2
            self._optimizers.append(
                torch.optim.Adam(self._dense, settings.lr, weight_decay=decay, fused=True)
            )
        if self._sparse:
            self._optimizers.append(torch.optim.SparseAdam(self._sparse, settings.lr))
        self._state: dict[str, Tensor] = {}
        for number, param in enumerate(trained):
            state = self._optimizers[0 if number < len(self._dense) else -1].state[param]
            state.update({name: torch.zeros_like(param) for name in MOMENTS})
            self._state |= {f"{name}.{number}": tensor for name, tensor in state.items()}
        self._device = trained[0].device
        dtype = torch.promote_types(trained[0].dtype, torch.float32)
        self._shuffler = Shuffler(indices, values, dtype, settings)

    def state(self) -> dict[str, Tensor]:
        return self._state

    def run_epoch(self, epoch: int) -> float:
        model = self._model
        size = self._settings.batch_size
        windows = self._shuffler.windows
        self._set_step_count(epoch * -(-self._count // size))
        total = torch.zeros((), dtype=torch.float64, device=self._device)
        step = 0
        with self._own_randomness(epoch), self._table_gradients(), torch.enable_grad():
            for window in range(epoch * windows, (epoch + 1) * windows):
                indices, values = (x.to(self._device) for x in self._shuffler.fill(window))
                for batch in zip(indices.split(size), values.split(size), strict=True):
                    if isinstance(model, TGL) and step % (model.rebuild_every or self._count) == 0:
                        model.rebuild_graphs()
                    total += self._step(*batch) * len(batch[1])
                    step += 1
        model.zero_grad()
        return float(total) / self._count

    def _set_step_count(self, steps: int) -> None:
        for param in self._dense:  # Fused Adam counts in a tensor, and SparseAdam in an int.
            self._optimizers[0].state[param]["step"] = param.new_tensor(steps, dtype=torch.float32)
        for param in self._sparse:
            self._optimizers[-1].state[param]["step"] = steps

    def _step(self, indices: Tensor, values: Tensor) -> Tensor:
        settings = self._settings
        model: Any = self._model
        for param in self._dense + self._sparse:
            param.grad = None
        prediction = self._call(indices).to(values.dtype)
        loss = batch_losses(model, settings, prediction, values).mean()
        objective = loss
        if any(settings.smoothness):
            nonnegative = getattr(model, "nonnegative", False)
            factors = [factor.abs() if nonnegative else factor for factor in model.factors]
            objective = loss + roughness(factors, settings.smoothness)
        objective.backward()
        for param in self._dense:
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.to_dense()
        for param in self._sparse if settings.l2 else ():
            if param.grad is not None:
                param.grad = grad = param.grad.coalesce()
                grad.values().add_(param.detach()[grad.indices()[0]], alpha=2 * settings.l2)
        for optimizer in self._optimizers:
            optimizer.step()
        return loss.detach()

    @contextlib.contextmanager
    def _own_randomness(self, epoch: int) -> Iterator[None]:
        """Dropout follows the seed, and leaves torch's generators as they were."""
        if type(self._model).__module__.startswith("fasttucker."):
            yield  # Ours draw nothing, and forking would race with other threads' draws.
            return
        devices = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(devices):
            seed = int(np.random.SeedSequence([self._settings.seed, epoch]).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            yield

    @contextlib.contextmanager
    def _table_gradients(self) -> Iterator[None]:
        """Have one of our models give the kind of gradient that its optimiser takes."""
        if not isinstance(self._model, TensorModel):
            yield
            return
        before = self._model.sparse
        self._model.sparse = self._settings.sparse
        try:
            yield
        finally:
            self._model.sparse = before


def trained_parameters(model: nn.Module, sparse: bool) -> tuple[list[Tensor], list[Tensor]]:
    """Those that follow Adam, and those that follow SparseAdam."""
    trained: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    tables = {id(table) for table in _row_tables(model)} if sparse else set()
    return [p for p in trained if id(p) not in tables], [p for p in trained if id(p) in tables]


def _row_tables(model: nn.Module) -> list[Tensor]:
    if isinstance(model, TensorModel):
        return [table for tables in model.row_tables() for table in tables]
    return [m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.sparse]
