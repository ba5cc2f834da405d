"""A fitted model on integer coordinates, in the user's units."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttucker.checks import check_level
from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.blend import Blend
from fasttucker.completion.components.protocol import Queries
from fasttucker.completion.intervals import Calibration, surroundings
from fasttucker.completion.state import State
from fasttucker.completion.validation.holdout import GapPattern
from fasttucker.data.observations import as_indices, check_range
from fasttucker.training.history import History

# Queries are taken in chunks, so that temporaries stay small and Ctrl-C gets through.
_CHUNK = 1 << 17


@dataclass(frozen=True)
class Predictor:
    """`known` is None when no prediction looks at the observed entries. `held_out` is (actual,
    predicted) for a sample of the validation entries."""

    shape: tuple[int, ...]
    blend: Blend
    low: np.ndarray
    high: np.ndarray
    known: SeriesIndex | None
    pattern: GapPattern
    axis: Axis
    calibration: Calibration
    history: History
    held_out: tuple[np.ndarray, np.ndarray]
    report: dict[str, Any]

    @property
    def model(self) -> Any:
        """The torch module, which predicts working values, or None if the model has none."""
        return getattr(self.blend.components[self.blend.stand_in], "module", None)

    def predict(self, indices: Any) -> np.ndarray:
        """float64 (n,) predictions for (n, order) coordinates."""
        indices = as_indices(indices, len(self.shape))
        predicted = np.empty(len(indices))
        for part, queries in self._chunks(indices):
            predicted[part] = self._bounded(queries.indices, self.blend.predict(queries))
        return predicted

    def interval(self, indices: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), between which a share `level` of the true values is expected to lie."""
        check_level("level", level)
        indices = as_indices(indices, len(self.shape))
        low, high = np.empty((2, len(indices)))
        for part, queries in self._chunks(indices):
            at = queries.indices
            predicted = self._bounded(at, self.blend.predict(queries))
            local = surroundings(self.known, self.axis, at)
            half = self.calibration.half_width(at, predicted, queries.kinds, local, level)
            low[part], high[part] = (self._bounded(at, predicted + x) for x in (-half, half))
        return low, high

    def state(self) -> State:
        return {
            "shape": self.shape,
            "blend": self.blend.state(),
            "bounds": {"low": self.low, "high": self.high},
            "entries": self.known and self.known.state(),
            "gaps": self.pattern.state(),
            "axis": self.axis,
            "intervals": self.calibration.state(),
            "history": {
                "train": self.history.train_loss,
                "valid": self.history.valid_loss,
                "best": self.history.best_epoch,
            },
            "held_out": {"actual": self.held_out[0], "predicted": self.held_out[1]},
            "report": self.report,
        }

    @classmethod
    def from_state(cls, state: State, device: Any = None) -> "Predictor":
        known = state["entries"] and SeriesIndex.from_state(state["entries"], state["shape"])
        return cls(
            tuple(state["shape"]),
            Blend.from_state(state["blend"], known, device),
            state["bounds"]["low"],
            state["bounds"]["high"],
            known,
            GapPattern.from_state(state["gaps"]),
            tuple(state["axis"]),
            Calibration.from_state(state["intervals"]),
            History(*(state["history"][key] for key in ("train", "valid", "best"))),
            (state["held_out"]["actual"], state["held_out"]["predicted"]),
            dict(state["report"]),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the saved state, which leaves out the caches that predicting builds."""
        device = None if self.model is None else next(self.model.parameters()).device
        return self.from_state, (self.state(), device)

    def check(self) -> None:
        """Refuse a model whose parts do not belong together."""
        actual, predicted = self.held_out
        sizes = tuple(map(len, self.calibration.row_counts))
        if sizes != self.shape or actual.shape != predicted.shape:
            raise ValueError("its parts disagree about their shapes")
        if not np.isfinite([*self.history.train_loss, *self.history.valid_loss]).all():
            raise ValueError("its history is not finite")
        # The first and last rows reach both ends of every table.
        corners = np.array([np.zeros(len(self.shape), int), np.subtract(self.shape, 1)])
        with np.errstate(all="ignore"):
            if not np.isfinite(self.interval(corners)).all():
                raise ValueError("its predictions are not finite")

    def _bounded(self, indices: np.ndarray, values: np.ndarray) -> np.ndarray:
        spread = self.blend.variables.spread
        return np.clip(values, spread(self.low, indices), spread(self.high, indices), out=values)

    def _chunks(self, indices: np.ndarray) -> Iterator[tuple[slice, Queries]]:
        check_range(indices, self.shape)
        for start in range(0, len(indices), _CHUNK):
            part = slice(start, start + _CHUNK)
            at = indices[part].astype(np.int32, copy=False)
            yield part, Queries(at, self.pattern.kinds(self.known, at))
