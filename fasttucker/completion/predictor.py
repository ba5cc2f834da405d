"""A fitted model on integer coordinates, in the user's units."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fasttucker.checks import check_level
from fasttucker.completion.analysis.gaps import Gaps, Queries
from fasttucker.completion.analysis.interventions import ConstantRuns, Interventions
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.metadata import Metadata
from fasttucker.completion.analysis.series import SeriesIndex, at_steps, axis_length, steps_along
from fasttucker.completion.blend import Blend
from fasttucker.completion.components import component_class
from fasttucker.completion.components.cold_start import ColdStart
from fasttucker.completion.constraints import rising
from fasttucker.completion.forecasting.forecast import Forecast, Forecasters
from fasttucker.completion.forecasting.window import Window
from fasttucker.completion.intervals import Calibration
from fasttucker.completion.persistence.codec import State, decode, encode
from fasttucker.completion.validation.dependence import Dependence
from fasttucker.completion.validation.scores import MIDDLE
from fasttucker.data.observations import Observations, as_indices, check_range

# Queries are taken in chunks, so that temporaries stay small and Ctrl-C gets through.
_CHUNK = 1 << 16
_CURVE_CELLS = 1_500_000


@dataclass(frozen=True)
class Predictor:
    """There is a blend for each channel of the `types`. `known` is None when no prediction
    looks at the observed entries. With `median`, fills aim at it and not at the mean.

    The level `shifts` have been taken out of the entries in `known`, and the `outliers` are not
    among them. Series that end at the step `origin` are forecast from those that go on. The
    `forecasters` pass on to the models that new data makes of this one.
    """

    shape: tuple[int, ...]
    blends: tuple[Blend, ...]
    types: VariableTypes
    known: SeriesIndex | None
    gaps: Gaps
    metadata: Metadata
    calibration: Calibration
    dependence: Dependence | None
    median: bool
    shifts: Interventions
    outliers: Interventions
    origin: int | None = field(default=None, compare=False)
    forecasters: dict[tuple[int, str], Forecasters] = field(default_factory=dict, compare=False)
    _forecasts: dict[tuple[int, str], Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def model(self) -> Any:
        """The torch module, which predicts working values, or None if the model has none."""
        return getattr(next(iter(self.blends[0].components.values())), "module", None)

    def predict(self, indices: Any, ahead: bool = False) -> np.ndarray:
        """float64 (n,) predictions for (n, order) coordinates. With `ahead`, time may pass the
        fitted rows."""
        indices = as_indices(indices, len(self.shape))
        if self._is_bare and not ahead and indices.dtype in (np.int32, np.int64):
            (component,) = self.blends[0].components.values()
            return self.types.allowed(indices, component.predict_alone(indices))  # type: ignore[attr-defined]
        return self.estimate(indices, np.zeros((0, 1)), ahead)[0]

    def answer(
        self, indices: Any, level: float | None, ahead: bool = False
    ) -> Sequence[np.ndarray]:
        """The predictions and, with a `level`, the two ends of their intervals."""
        if level is None:
            return [self.predict(indices, ahead)]
        check_level("level", level)
        predicted, (low, high) = self.estimate(indices, np.array([[-level], [level]]), ahead)
        return predicted, np.minimum(low, predicted), np.maximum(high, predicted)

    def estimate(
        self, indices: Any, levels: np.ndarray, ahead: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and the values at the (k, n or 1) signed levels; see `Scores.at`."""
        indices = as_indices(indices, len(self.shape))
        limits = list(self.shape)
        if ahead and self.gaps.axis:
            limits[self.gaps.axis[0]] = 2**31 - 1
        check_range(indices, limits)
        levels = np.broadcast_to(levels, (len(levels), len(indices)))
        predicted = np.empty(len(indices))
        ends = np.empty(levels.shape)
        for start in range(0, len(indices), _CHUNK):
            part = slice(start, start + _CHUNK)
            asked = indices[part].astype(np.int32, copy=False)
            predicted[part], ends[:, part] = self._estimate(asked, levels[:, part])
        return predicted, ends

    @classmethod
    def restore(cls, state: State, device: Any) -> "Predictor":
        """From what `encode` made of it. The blends and their components share the entries."""
        bare = decode(cls, state, blends=())
        blends = []
        for channel, blend in enumerate(state["blends"]):
            known = bare.known and bare.types.channel(bare.known, channel)
            components = {
                name: decode(component_class(name), part, known=known)
                for name, part in blend["components"].items()
            }
            for part in components.values():
                if device and hasattr(part, "module"):
                    part.module.to(device)
            blends.append(decode(Blend, blend, components=components, known=known))
        return replace(bare, blends=tuple(blends))

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the saved state, which leaves out the caches that predicting builds."""
        device = None if self.model is None else next(self.model.parameters()).device
        return self.restore, (encode(self), device)

    def check(self) -> None:
        """Refuse a model whose parts do not belong together."""
        metadata = self.metadata
        modes = {*self.gaps.axis, metadata.records, *metadata.ordered, *metadata.donor_modes}
        shapes = {
            tuple(map(len, self.calibration.row_counts)),
            (self.known.data if self.known else self).shape,
        }
        if shapes != {self.shape} or not modes <= {*range(len(self.shape))}:
            raise ValueError("its parts disagree about their shapes")
        # The first and last rows reach both ends of every table.
        corners = np.array([np.zeros(len(self.shape)), np.subtract(self.shape, 1)], np.int32)
        with np.errstate(all="ignore"):
            queries = Queries(corners, self.known, self.gaps)
            predicted = self.types.decode(corners, [x.predict(queries) for x in self.blends])
            if not np.isfinite(self.calibration.offsets(queries, predicted, np.eye(2) - 0.5)).all():
                raise ValueError("its predictions are not finite")

    def _estimate(self, indices: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        predicted, ends = self._cell_by_cell(indices, levels)
        axis = self.gaps.axis
        if self.known and len(at := self.types.of_kind(indices, "cumulative")):
            at = at[self.known.along(axis).find(indices[at]) >= 0]

            def levelled(cells: np.ndarray) -> np.ndarray:
                fills = self._cell_by_cell(cells, np.zeros((0, len(cells))))[0]
                return fills - self.shifts.total(cells, self.shape, axis)

            shifts = self.shifts.total(indices[at], self.shape, axis)
            fills, least, greatest = np.add(rising(self.known, axis, indices[at], levelled), shifts)
            ends[:, at] = np.clip(ends[:, at] + fills - predicted[at], least, greatest)
            predicted[at] = self.types.allowed(indices[at], fills)
        for row in ends:
            self.types.allowed(indices, row, wrap=False)
        return predicted, ends

    def _cell_by_cell(
        self, indices: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.median:
            levels = np.vstack([levels, np.broadcast_to(MIDDLE, (2, len(indices)))])
        queries = Queries(self.within(indices), self.known, self.gaps)
        # The first channel comes last, as the intervals read its components' answers.
        channels: list[np.ndarray] = []
        for channel in reversed(range(len(self.blends))):
            values, offsets = self._channel(
                channel, queries, indices, levels, self.cold_starts[channel]
            )
            channels.insert(0, values)
        shifts = self.shifts.total(indices, self.shape, self.gaps.axis)
        if self._constant_runs:
            ahead = (indices - queries.indices).max(axis=1) * axis_length(
                self.shape, self.gaps.axis[1:]
            )
            values[:] = self._constant_runs.held(queries.indices, ahead, values)
        values += shifts
        predicted = self.types.decode(indices, channels)
        if len(levels) and queries.answers:
            own = offsets
            offsets = self.calibration.offsets(queries, predicted - shifts, levels)
            own[:, self.types.of_kind(indices, "angle", "category")] = np.nan
            if self.known is None:  # A forecast only knows how well it extends the model's curves.
                own = np.copysign(np.hypot(own, offsets), levels)
            offsets = np.where(np.isnan(own), offsets, own)
        ends = predicted + offsets
        if self.median:
            return self.types.medians(indices, predicted, ends[-2:].mean(axis=0)), ends[:-2]
        return predicted, ends

    def _channel(
        self, channel: int, queries: Queries, indices: np.ndarray, levels: np.ndarray,
        cold_starts: Sequence[ColdStart] = (),
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """A channel's predictions, and its offsets for the cells that the blend does not answer."""
        predicted = np.full(len(indices), np.nan)
        offsets = np.full(levels.shape, np.nan)
        specialists: list[ColdStart | Forecast] = [
            *cold_starts[::-1],
            *self._forecasts_for(channel, indices),
        ]
        for specialist in specialists:
            if len(at := np.flatnonzero(np.isnan(predicted) & specialist.claims(indices))):
                predicted[at], offsets[:, at] = specialist.estimate(indices[at], levels[:, at])
        # The blend would first smooth the whole record, which a plain forecast has no use for.
        if np.isnan(predicted).any() or self.types.is_coded or not self.known:
            predicted = np.where(
                np.isnan(predicted), self.blends[channel].predict(queries), predicted
            )
        return predicted, offsets

    def _forecasts_for(self, channel: int, indices: np.ndarray) -> Iterator[Forecast]:
        if not (axis := self.gaps.axis):
            return
        steps = steps_along(indices, self.shape, axis)
        first, last = self.metadata.span
        needs = {
            "given": self.origin,
            "forward": (steps > last).any(),
            "backward": (steps < first).any(),
        }
        for kind in filter(needs.get, needs):
            if (key := (channel, kind)) not in self._forecasts:
                is_backward = kind == "backward"
                known = self.blends[channel].known or self._curves(channel, is_backward)
                origin = self.origin if kind == "given" else None
                window = known and Window.of(known, axis, (first, last), is_backward, origin)
                self._forecasts[key] = window and Forecast(
                    window, self.types.variables, self.median, self.forecasters.get(key)
                )
            if forecast := self._forecasts[key]:
                self.forecasters[key] = forecast.forecasters
                yield forecast

    @cached_property
    def _constant_runs(self) -> ConstantRuns | None:
        if self.known and self.follows_series:
            return ConstantRuns(self.known, self.gaps.axis, self.types)
        return None

    @cached_property
    def _is_bare(self) -> bool:
        """Whether it is a paper's model whose output only needs mapping back, which is faster."""
        is_full = self.metadata.span == (0, axis_length(self.shape, self.gaps.axis) - 1)
        is_plain = not (self.known or self.types.is_coded or self.median)
        return is_full and is_plain and self.model is not None

    @cached_property
    def cold_starts(self) -> list[list[ColdStart]]:
        def fill(channel: int, cells: np.ndarray) -> np.ndarray:
            queries = Queries(self.within(cells), self.known, self.gaps)
            return self._channel(channel, queries, cells, np.zeros((0, len(cells))))[0]

        found = list(self.metadata.sparse_rows(self.calibration.row_counts))
        return [
            [
                ColdStart(x.known, *rows, self.types.variables, partial(fill, at))
                for rows in found
                if x.known
            ]
            for at, x in enumerate(self.blends)
        ]

    @property
    def follows_series(self) -> bool:
        """Whether it watches for level shifts and constant runs, as no paper's model does."""
        return bool(self.known and self.gaps.axis) and self.model is None

    def _curves(self, channel: int, backward: bool) -> SeriesIndex | None:
        """The model's own values near one end of the record, for want of the entries."""
        axis = self.gaps.axis
        first, last = self.metadata.span
        sizes = [1 if mode in axis else size for mode, size in enumerate(self.shape)]
        steps = np.arange(first, last + 1)[:: 1 if backward else -1][
            : _CURVE_CELLS // math.prod(sizes)
        ]
        if len(steps) < 8:
            return None
        heads = np.argwhere(np.ones(sizes)).astype(np.int32)
        cells = at_steps(
            heads.repeat(len(steps), axis=0), self.shape, axis, np.tile(steps, len(heads))
        )
        values = self.blends[channel].predict(Queries(cells, None, self.gaps))
        return SeriesIndex(Observations(cells, values, self.shape, assume_unique=True), {})

    def within(self, indices: np.ndarray) -> np.ndarray:
        """The nearest fitted coordinates."""
        return np.minimum(indices, np.subtract(self.shape, 1, dtype=np.int32))
