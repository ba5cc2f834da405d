"""The whole completion task on integer coordinates, in the user's units."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core.errors import NumbaError
from torch import nn

from fasttucker.completion.ensemble import Ensemble
from fasttucker.completion.fitting import Fitting
from fasttucker.completion.intervals import Calibration, surroundings
from fasttucker.completion.networks import Network, resolve_device
from fasttucker.completion.options import Options
from fasttucker.completion.state import decode, encode
from fasttucker.data.observations import Observations, as_indices, check_range
from fasttucker.training.history import History
from fasttucker.training.progress import Report

__all__ = ["Interrupted", "Options", "Pipeline", "fit_pipeline"]

# Queries are taken in chunks, so that temporaries stay small and Ctrl-C gets through.
_CHUNK = 1 << 17
_TORCH_INDICES = np.int32, np.int64
_KEPT_HELD_OUT = 5000
_DAMAGE = (
    ArithmeticError,
    AttributeError,
    LookupError,
    NumbaError,
    RuntimeError,
    TypeError,
    ValueError,
)
_PARTS = ("shape", "ensemble", "calibration", "history", "held_out")


@dataclass(frozen=True)
class Pipeline:
    """A fitted model. `held_out` is (actual, predicted) for a sample of the validation entries."""

    shape: tuple[int, ...]
    ensemble: Ensemble
    calibration: Calibration
    history: History
    held_out: tuple[np.ndarray, np.ndarray]
    report: dict[str, Any]

    @property
    def model(self) -> nn.Module | None:
        """The torch module, which predicts working values, or None if the model has none."""
        base = self.ensemble.members[0].base
        return base.module if isinstance(base, Network) else None

    def predict(self, indices: Any) -> np.ndarray:
        """float64 (n,) predictions for (n, order) coordinates."""
        indices = as_indices(indices, len(self.shape))
        if indices.dtype in _TORCH_INDICES and self._is_bare_cpu_model():
            return self.ensemble.predict(indices)  # The model checks the range itself.
        predicted = np.empty(len(indices))
        for part, queries in self._chunks(indices):
            predicted[part] = self.ensemble.predict(queries)
        return predicted

    def interval(self, indices: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), between which a share `level` of the true values is expected to lie."""
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, not {level}")
        indices, ensemble = as_indices(indices, len(self.shape)), self.ensemble
        low, high = np.empty((2, len(indices)))
        for part, queries in self._chunks(indices):
            predicted, kinds = ensemble.predict(queries), ensemble.kinds(queries)
            local = surroundings(ensemble.known, ensemble.axis, queries)
            half = self.calibration.half_width(queries, predicted, kinds, local, level)
            low[part] = ensemble.bounded(queries, predicted - half)
            high[part] = ensemble.bounded(queries, predicted + half)
        return low, high

    def _is_bare_cpu_model(self) -> bool:
        model = self.model
        return model is not None and self.ensemble.known is None and next(model.parameters()).is_cpu

    def _chunks(self, indices: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        check_range(indices, self.shape)
        for start in range(0, len(indices), _CHUNK):
            part = slice(start, start + _CHUNK)
            yield part, indices[part].astype(np.int32, copy=False)

    def state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """JSON-able metadata and the arrays that it names."""
        arrays: dict[str, np.ndarray] = {}
        meta = {name: encode(getattr(self, name), name, arrays) for name in _PARTS}
        return {**meta, "report": self.report}, arrays

    @classmethod
    def from_state(
        cls, meta: Any, arrays: Mapping[str, np.ndarray], device: Any = None
    ) -> "Pipeline":
        """Rebuild what `state` gave. Anything else raises a ValueError."""
        device = resolve_device(device)
        try:
            parts = {name: decode(meta[name], arrays, device) for name in _PARTS}
            pipeline = cls(**parts, report=dict(meta["report"]))
            pipeline._check()
        except _DAMAGE as error:
            raise ValueError(f"the saved model is damaged: {error!r}") from error
        return pipeline

    def _check(self) -> None:
        sizes = [tuple(map(len, self.calibration.row_counts))]
        if self.ensemble.known is not None:
            sizes.append(self.ensemble.known.data.shape)
        actual, predicted = self.held_out
        if any(size != self.shape for size in sizes) or actual.shape != predicted.shape:
            raise ValueError("its parts disagree about their shapes")
        if not np.isfinite([*self.history.train_loss, *self.history.valid_loss]).all():
            raise ValueError("its history is not finite")
        # The first and last rows reach both ends of every table.
        corners = np.array([np.zeros(len(self.shape), int), np.subtract(self.shape, 1)])
        with np.errstate(all="ignore"):
            if not np.isfinite(self.interval(corners)).all():
                raise ValueError("its predictions are not finite")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C while a paper's model trained. `pipeline` holds its best epoch so far."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline


def fit_pipeline(
    data: Observations, options: Options, progress: bool | Report | None = None
) -> Pipeline:
    """Fit `options.model` to the observed entries; `progress` is as in `fasttucker.fit`."""
    resolve_device(options.device)
    fitting = Fitting(data, options)
    ensemble, calibration, report, history, (actual, predicted) = fitting.run(progress)
    step = -(-len(actual) // _KEPT_HELD_OUT)
    held_out = actual[::step], predicted[::step]
    pipeline = Pipeline(data.shape, ensemble, calibration, history, held_out, report)
    if fitting.selection.interrupted:
        raise Interrupted(pipeline)
    return pipeline
