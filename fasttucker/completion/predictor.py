"""A fitted model on integer coordinates, in the user's units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fasttucker.checks import check_level
from fasttucker.completion.analysis.gaps import Gaps, Queries
from fasttucker.completion.analysis.kinds import VariableTypes
from fasttucker.completion.analysis.metadata import Metadata
from fasttucker.completion.analysis.series import SeriesIndex, at_steps, axis_length, steps_along
from fasttucker.completion.analysis.shifts import Shifts
from fasttucker.completion.blend import Blend
from fasttucker.completion.components import component_class
from fasttucker.completion.components.cold_start import ColdStart
from fasttucker.completion.constraints import rising
from fasttucker.completion.forecasting.forecast import Forecast, Lessons
from fasttucker.completion.forecasting.steady import Standstills
from fasttucker.completion.forecasting.window import Window
from fasttucker.completion.intervals import Calibration
from fasttucker.completion.persistence.codec import State, decode, encode
from fasttucker.completion.validation.dependence import Dependence
from fasttucker.completion.validation.scores import MIDDLE
from fasttucker.data.observations import Observations, as_indices, check_range

# Queries are taken in chunks, so that temporaries stay small and Ctrl-C gets through.
_CHUNK = 1 << 16
_CODED = ("angle", "category")
_CURVE_CELLS = 1_500_000


@dataclass(frozen=True)
class Predictor:
    """There is a blend for each channel of the `meanings`. `known` is None when no prediction
    looks at the observed entries. With `median`, fills aim at it and not at the mean.

    The `shifts` have been taken out of the entries in `known`. The forecasts' `lessons` pass on to
    the models that new data makes of this one. One that holds a stretch of a longer record may
    have that record's `early` entries, which show what is usual.
    """

    shape: tuple[int, ...]
    blends: tuple[Blend, ...]
    meanings: VariableTypes
    known: SeriesIndex | None
    gaps: Gaps
    metadata: Metadata
    calibration: Calibration
    dependence: Dependence | None
    median: bool
    shifts: Shifts
    lessons: dict[tuple[int, bool], Lessons] = field(default_factory=dict, compare=False)
    early: SeriesIndex | None = field(default=None, compare=False)
    _forecasts: dict[tuple[int, bool], Forecast | None] = field(
        default_factory=dict, init=False, compare=False
    )

    @property
    def model(self) -> Any:
        """The torch module, which predicts working values, or None if the model has none."""
        return getattr(next(iter(self.blends[0].components.values())), "module", None)

    def predict(self, indices: Any, ahead: bool = False) -> np.ndarray:
        """float64 (n,) predictions for (n, order) coordinates. With `ahead`, time may pass the
        fitted rows."""
        indices = as_indices(indices, len(self.shape))
        if self._bare and not ahead and indices.dtype in (np.int32, np.int64):
            return self._bare.predict_alone(indices)
        return self.estimate(indices, np.zeros((0, 1)), ahead)[0]

    def interval(self, indices: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), between which a share `level` of the true values is expected to lie."""
        return self.with_interval(indices, level)[1:]

    def with_interval(
        self, indices: Any, level: float, ahead: bool = False
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        check_level("level", level)
        predicted, (low, high) = self.estimate(indices, np.array([[-level], [level]]), ahead)
        return predicted, np.minimum(low, predicted), np.maximum(high, predicted)

    def estimate(
        self, indices: Any, levels: np.ndarray, ahead: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The predictions, and the values at the (k, n or 1) signed levels; see `Scores.at`."""
        indices, limits = as_indices(indices, len(self.shape)), list(self.shape)
        if ahead and self.gaps.axis:
            limits[self.gaps.axis[0]] = 2**31 - 1
        check_range(indices, limits)
        levels = np.broadcast_to(levels, (len(levels), len(indices)))
        predicted, ends = np.empty(len(indices)), np.empty(levels.shape)
        for start in range(0, len(indices), _CHUNK):
            part = slice(start, start + _CHUNK)
            asked = indices[part].astype(np.int32, copy=False)
            predicted[part], ends[:, part] = self._estimate(asked, levels[:, part], ahead)
        return predicted, ends

    @classmethod
    def restore(cls, state: State, device: Any) -> "Predictor":
        """From what `encode` made of it. The blends and their components share the entries."""
        bare = decode(cls, state, blends=())
        blends = []
        for channel, blend in enumerate(state["blends"]):
            known = bare.known and bare.meanings.channel(bare.known, channel)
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
        entries = self.known.data.shape if self.known else self.shape
        if not tuple(map(len, self.calibration.row_counts)) == entries == self.shape:
            raise ValueError("its parts disagree about their shapes")
        metadata = self.metadata
        modes = {
            *self.gaps.axis,
            metadata.records,
            *metadata.ordered,
            *metadata.donor_modes,
            *metadata.features,
        }
        if not all(isinstance(mode, int) and 0 <= mode < len(self.shape) for mode in modes):
            raise ValueError("it names a mode that it does not have")
        # The first and last rows reach both ends of every table.
        corners = np.array([np.zeros(len(self.shape)), np.subtract(self.shape, 1)], np.int32)
        with np.errstate(all="ignore"):
            queries = Queries(corners, self.known, self.gaps)
            predicted = self.meanings.decode(corners, [x.predict(queries) for x in self.blends])
            if not np.isfinite(self.calibration.offsets(queries, predicted, np.eye(2) - 0.5)).all():
                raise ValueError("its predictions are not finite")

    def _estimate(
        self, indices: np.ndarray, levels: np.ndarray, ahead: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        (predicted, ends), at = (
            self._cell_by_cell(indices, levels, ahead),
            self.meanings.of_kind(indices, "cumulative"),
        )
        if self.known and len(at):
            at = at[self.known.along(self.gaps.axis).find(indices[at]) >= 0]

            def plain(cells: np.ndarray) -> np.ndarray:
                return self._cell_by_cell(cells, np.zeros((0, len(cells))), True)[0]

            fills, least, greatest = rising(self.known, self.gaps.axis, indices[at], plain)
            ends[:, at] = np.clip(ends[:, at] + fills - predicted[at], least, greatest)
            predicted[at] = fills
        if self.shifts:
            shifts = self.shifts.at(indices, self.shape, self.gaps.axis)
            predicted, ends = self.meanings.allowed(indices, predicted + shifts), ends + shifts
        for row in ends:
            self.meanings.allowed(indices, row, wrap=False)
        return predicted, ends

    def _cell_by_cell(
        self, indices: np.ndarray, levels: np.ndarray, ahead: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.median:
            levels = np.vstack([levels, np.broadcast_to(MIDDLE, (2, len(indices)))])
        predicted, offsets = self._forecast_alone(indices, levels) or self._blended(
            indices, levels, ahead
        )
        ends = predicted + offsets
        if self.median:
            return self.meanings.medians(indices, predicted, ends[-2:].mean(axis=0)), ends[:-2]
        return predicted, ends

    def _forecast_alone(
        self, indices: np.ndarray, levels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """If all the cells are plain forecasts. The blend would first smooth the whole record."""
        if not (self.known and self.gaps.axis and len(indices)) or self.meanings.is_coded:
            return None
        if steps_along(indices, self.shape, self.gaps.axis).min() <= self.metadata.span[1]:
            return None
        forecast, lent = self._forecast(0, False), self._cold_starts[0]
        if not (forecast and forecast.claims(indices).all()) or any(
            x.claims(indices).any() for x in lent
        ):
            return None
        predicted, offsets = forecast.estimate(indices, levels)
        return self.meanings.decode(indices, [predicted]), offsets

    def _blended(
        self, indices: np.ndarray, levels: np.ndarray, ahead: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        queries = Queries(self.within(indices) if ahead else indices, self.known, self.gaps)
        # The first channel comes last, as the intervals read its components' answers.
        found = [
            self._channel(x, queries, indices, levels) for x in reversed(range(len(self.blends)))
        ]
        predicted = self.meanings.decode(indices, [values for values, _ in reversed(found)])
        if self._standstills:
            axis, (first, last) = self.gaps.axis, self.metadata.span
            steps = steps_along(indices, self.shape, axis)
            held = self._standstills.held(queries.neighbours(axis), predicted)
            predicted = np.where((first <= steps) & (steps <= last), held, predicted)
        if not len(levels):
            return predicted, np.zeros(levels.shape)
        offsets, own = self.calibration.offsets(queries, predicted, levels), found[-1][1]
        own[:, self.meanings.of_kind(indices, *_CODED)] = np.nan
        if self.known is None:  # A forecast only knows how well it extends the model's curves.
            own = np.copysign(np.hypot(own, offsets), levels)
        return predicted, np.where(np.isnan(own), offsets, own)

    @property
    def follows_series(self) -> bool:
        """Whether it watches single series for jumps and standstills, as no paper's model does."""
        return bool(self.known and self.gaps.axis) and self.model is None

    @cached_property
    def _standstills(self) -> Standstills | None:
        if self.known and self.follows_series:
            return Standstills(self.known, self.gaps.axis, self.meanings)
        return None

    def _channel(
        self,
        channel: int,
        queries: Queries,
        indices: np.ndarray,
        levels: np.ndarray,
        borrow: bool = True,
    ) -> tuple[np.ndarray, np.ndarray]:
        """A channel's predictions, and its offsets for the cells beyond the blend's reach."""
        predicted, offsets = self.blends[channel].predict(queries), np.full(levels.shape, np.nan)
        for at, specialist in self._specialists(channel, indices, borrow):
            if len(at := at[specialist.claims(indices[at])]):
                predicted[at], offsets[:, at] = specialist.estimate(indices[at], levels[:, at])
        return predicted, offsets

    def _specialists(
        self, channel: int, indices: np.ndarray, borrow: bool
    ) -> Iterator[tuple[np.ndarray, Forecast | ColdStart]]:
        if self.gaps.axis:
            steps, (first, last) = (
                steps_along(indices, self.shape, self.gaps.axis),
                self.metadata.span,
            )
            for backward, outside in ((False, steps > last), (True, steps < first)):
                if outside.any() and (forecast := self._forecast(channel, backward)):
                    yield np.flatnonzero(outside), forecast
        for cold_start in self._cold_starts[channel] if borrow else ():
            yield np.arange(len(indices)), cold_start

    def _forecast(self, channel: int, backward: bool) -> Forecast | None:
        key, axis, known = (channel, backward), self.gaps.axis, self.blends[channel].known
        if key not in self._forecasts:
            known, span = (known, self.metadata.span) if known else self._curves(*key)
            is_even = known is not None and axis[0] not in known.positions
            window = Window.of(known, axis, span, backward) if known and is_even else None
            settings = self.meanings.variables, self.median, backward, self.lessons.get(key)
            forecast = self._forecasts[key] = Forecast(window, *settings) if window else None
            if forecast:
                self.lessons[key] = forecast.lessons
        return self._forecasts[key]

    def _curves(self, channel: int, backward: bool) -> tuple[SeriesIndex | None, tuple[int, int]]:
        """The model's own values near one end of the record, for want of the entries."""
        axis, (first, last) = self.gaps.axis, self.metadata.span
        sizes = [1 if mode in axis else size for mode, size in enumerate(self.shape)]
        if (length := min(last - first + 1, _CURVE_CELLS // math.prod(sizes))) < 8:
            return None, (first, last)
        first = first if backward else last + 1 - length
        heads = np.indices(sizes, np.int32).reshape(len(sizes), -1).T
        steps = np.tile(np.arange(length) + first, len(heads))
        cells = at_steps(np.repeat(heads, length, axis=0), self.shape, axis, steps)
        values = self.blends[channel].predict(Queries(cells, None, self.gaps))
        curves = Observations(cells, values, self.shape, assume_unique=True)
        return SeriesIndex(curves, {}), (first, first + length - 1)

    @cached_property
    def _bare(self) -> Any:
        """A paper's model whose own output needs no more than mapping back, which saves passes."""
        (component, *others), meanings = self.blends[0].components.values(), self.meanings
        steps = axis_length(self.shape, self.gaps.axis)
        is_plain = not (
            others or self.known or meanings.is_coded or self.median
        ) and self.metadata.span == (
            0,
            steps - 1,
        )
        is_bounded = getattr(component, "keeps_within", lambda *_: False)
        return component if is_plain and is_bounded(meanings.low, meanings.high) else None

    @cached_property
    def _cold_starts(self) -> list[list[ColdStart]]:
        def fill(channel: int, cells: np.ndarray) -> np.ndarray:
            queries = Queries(self.within(cells), self.known, self.gaps)
            return self._channel(channel, queries, cells, np.zeros((0, len(cells))), False)[0]

        found, variables = (
            list(self.metadata.sparse_rows(self.calibration.row_counts)),
            self.meanings.variables,
        )
        return [
            [
                ColdStart(blend.known, *rows, variables, partial(fill, channel))
                for rows in found
                if blend.known
            ]
            for channel, blend in enumerate(self.blends)
        ]

    def within(self, indices: np.ndarray) -> np.ndarray:
        """The nearest fitted coordinates."""
        return np.minimum(indices, np.subtract(self.shape, 1, dtype=np.int32))
