"""The whole task, in the user's own labels and units."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from fasttucker import metrics
from fasttucker.checks import check_choice, check_level, check_whole
from fasttucker.completion import sampling
from fasttucker.completion.batch import Batch
from fasttucker.completion.labelled_model import LabelledModel
from fasttucker.completion.options import Options
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.reindex import reindex
from fasttucker.data.observations import Observations
from fasttucker.io.future import blank_future
from fasttucker.io.gaps import check_size
from fasttucker.io.labels import queries
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled, time_modes
from fasttucker.io.notes import warn_of
from fasttucker.io.options import Extent, ReadOptions, as_list, take_settings
from fasttucker.io.read import fill_settings, open_like, open_source
from fasttucker.io.schema import Schema
from fasttucker.io.source import Fill, Source
from fasttucker.training.history import History
from fasttucker.training.progress import Report

# A lock can be neither copied nor pickled, so it is kept beside its Completer.
_LOCKS: "WeakKeyDictionary[Completer, threading.Lock]" = WeakKeyDictionary()


class Completer:
    """Fits a model to a table, array or file, and predicts its missing entries.

    Args:
        model: "auto", "bayes", "interpolate", or one of the papers' models: "kabin", "neutucf",
            "tucker", "cp", "tgl", "costco", "ncf", "neumf".
        rank: One number, or one per mode for the Tucker models. None leaves it to the model.
        transform: "auto", "none", "sqrt", "log" or "log1p".
        device: Where the papers' models train and predict.
        progress: A bool, or a function of (epoch, train loss, validation loss). None shows a bar
            on a terminal. Gibbs sweeps may call it from other threads, one at a time.
        **options: The other fields of `Options`, such as `metric`, `bounds` and `epochs`.
    """

    def __init__(
        self,
        model: str = "auto",
        rank: Any = None,
        transform: str = "auto",
        seed: int = 0,
        device: Any = None,
        *,
        progress: bool | Report | None = None,
        **options: Any,
    ) -> None:
        if unknown := sorted(set(options) - {field.name for field in fields(Options)}):
            raise TypeError(f"Completer has no option {unknown[0]!r}")
        self.options = Options(model, rank, transform, seed, device, **options)
        self.progress = progress
        self._result: LabelledModel | None = None

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.predictor.shape)) if self._result else "not fitted"
        return f"Completer({self.options.model!r}, {shape})"

    def fit(self, data: Any, **layout: Any) -> Self:
        """Fit to anything that `read` takes, with its keywords, such as `modes` and `value`.

        After Ctrl-C, one of the papers' models holds its best epoch so far.
        """
        source = open_source(data, self.read_options(**layout))
        warn_of(source.data)
        self._result = LabelledModel.fit(source, self.options, self.progress)
        if self._result.record.report.get("interrupted"):
            raise KeyboardInterrupt
        return self

    def predict(self, coordinates: Any, unknown: str = "error") -> np.ndarray:
        """(n,) values for a DataFrame of labels, Observations, or (n, order) zero-based indices.

        Labels may name later times than were fitted. Any other label that the model lacks is an
        error or, with `unknown="average"`, gets its mode's average row.
        """
        return self.answer(*self._located(coordinates, unknown))[0]

    def interval(
        self, coordinates: Any, level: float = 0.9, unknown: str = "error"
    ) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), between which a share `level` of the true values is expected to lie."""
        _, low, high = self.answer(*self._located(coordinates, unknown), level)
        return low, high

    def score(self, test: Any, **layout: Any) -> dict[str, float]:
        """MAE, RMSE, MRE and NRE on known entries. A table has the fitted one's columns."""
        known = self.open(test, **layout).data
        return metrics.score(known.values, self.predict(known))

    def complete(
        self, data: Any, interval: float | None = None, marks: bool | None = None, **settings: Any
    ) -> Any:
        """`data` with its gaps filled from its own values and this model, which is not changed.

        It may hold later times, new labels, or other values. See also the function `complete`.
        """
        extent, marks = fill_settings(data, settings, interval, marks)
        source = self.open(data, **settings)
        return source.filled(self.impute(source, extent, interval, marks))

    def update(self, data: Any, refit: bool = True, **layout: Any) -> Self:
        """Take new entries into the model. One at a fitted coordinate replaces the old value.

        It warns of new labels, outliers and level shifts. With `refit`, it fits again whenever the
        record has grown by a quarter, unless the model is one of the papers'.
        """
        with _LOCKS.setdefault(self, threading.Lock()):
            source = self.open(data, **layout)
            updated = self._fitted.updated(source, self.options, refit)
            warn_of(source.data)
            self._result = updated
        return self

    def forecast(self, steps: int, interval: float | None = None, given: Any = None) -> Any:
        """The next `steps` of every series, in the form of the fitted data.

        `given` has the values of some columns at those steps, such as a weather forecast.
        """
        source, fill = self.forecast_fill(steps, interval, given)
        return source.filled(fill)

    def sample(
        self, data: Any, n: int, seed: int = 0, marks: bool | None = None, **settings: Any
    ) -> list[Any]:
        """`n` copies of `data`, whose gaps hold plausible values and not the best guess."""
        extent, marks = fill_settings(data, settings, None, marks)
        source = self.open(data, **settings)
        return [source.filled(fill) for fill in self.sample_fills(source, extent, n, seed, marks)]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        self._fitted.save(Path(path), self.options)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = None) -> Self:
        """Read what `save` wrote. No code in the file is ever run."""
        completer = cls()
        completer._result, completer.options = LabelledModel.load(Path(path).expanduser(), device)
        return completer

    def read_options(self, **layout: Any) -> ReadOptions:
        """The reader must keep a column that `kinds` calls a category, whatever it looks like."""
        kinds = self.options.kinds if isinstance(self.options.kinds, Mapping) else {}
        if named := [name for name, kind in kinds.items() if kind == "category"]:
            layout["categories"] = [*as_list(layout.get("categories")), *named]
        return ReadOptions(**layout)

    def open(self, data: Any, **layout: Any) -> Source:
        """Read other data the way the fitted data was read."""
        return open_like(data, ReadOptions(**layout), self.axes, self.schema)

    def impute(self, source: Source, extent: Extent, level: float | None, marks: bool) -> Fill:
        """Values for the gaps of a source. An unfitted model is first fitted to it, if need be."""
        return self.fill(source.data, self._gaps(source, extent), level, marks)

    def fill(
        self, data: Observations, cells: np.ndarray, level: float | None = None,
        marks: bool = False, unrelated: bool = False,
    ) -> Fill:  # fmt: skip
        """Values for some cells of `data`.

        With `unrelated`, its records are not the fitted ones, whatever their labels.
        """
        found: Any = np.zeros((3 if level else 1, 0))
        if len(cells):
            predictor, at = self._fitted.given(Labelled.of(data), cells, self.options, unrelated)
            found = predictor.answer(at, level, True)
        return Fill(cells, found[0], tuple(found[1:]) or None, marks)

    def sample_fills(
        self, source: Source, extent: Extent, n: int, seed: int, marks: bool
    ) -> list[Fill]:
        check_whole("`n`", n, 1)
        check_whole("`seed`", seed, 0)
        cells = self._gaps(source, extent)
        check_size(n * len(cells))
        if not len(cells):
            return [self.fill(source.data, cells, None, marks)] * n
        draws = sampling.draw(*self._fitted.given(source.data, cells, self.options), n, seed)
        return [Fill(cells, values, None, marks) for values in draws]

    def forecast_fill(
        self, steps: int, level: float | None, given: Any = None
    ) -> tuple[Source, Fill]:
        check_whole("`steps`", steps, 1)
        check_level("`interval`", level)
        mode = (*time_modes(self.axes), *self.predictor.gaps.axis, None)[0]
        source = blank_future(self.schema, self.axes, steps, mode)
        if given is None:
            return source, self.impute(source, Extent("none"), level, False)
        cells = source.gaps(Extent("none"))
        warn_of(data := self.open(given).data)
        predictor, at, known = self._fitted.known_ahead(data, source.data, cells, self.options)
        values, *ends = np.where(np.isnan(known), predictor.answer(at, level, True), known)
        return source, Fill(cells, values, tuple(ends) or None, False)

    def answer(
        self, indices: np.ndarray, ahead: bool, level: float | None = None
    ) -> Sequence[np.ndarray]:
        """The predictions and any interval's ends, where labels give −1 for the average row."""
        fitted = self.predictor
        if not (ahead and (is_new := indices < 0).any()):
            return fitted.answer(indices, level, ahead)
        # The average row is a new one that has no entries.
        shape = tuple(np.add(fitted.shape, is_new.any(axis=0)).tolist())
        batch = Batch.empty(fitted, shape)
        grown = reindex(batch, batch.all_rows)
        found = np.array(fitted.answer(indices.clip(0), level, True))
        at = is_new.any(axis=1)
        found[:, at] = grown.answer(np.where(is_new, fitted.shape, indices)[at], level, True)
        return list(found)

    @property
    def is_fitted(self) -> bool:
        return self._result is not None

    @property
    def report(self) -> dict[str, Any]:
        """What was read, what was chosen, the held-out errors and the suspects, ready for JSON."""
        return self._fitted.report

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Each mode's `name` and `labels`."""
        return self._fitted.axes

    @property
    def schema(self) -> Schema:
        return self._fitted.schema

    @property
    def history(self) -> History:
        return self._fitted.record.history

    @property
    def held_out(self) -> tuple[np.ndarray, np.ndarray]:
        """(actual, predicted) for a sample of the validation entries."""
        return self._fitted.record.held_out

    @property
    def model(self) -> Any:
        """The torch module of one of the papers' models. It predicts transformed values."""
        return self.predictor.model

    @property
    def predictor(self) -> Predictor:
        return self._fitted.predictor

    @property
    def _fitted(self) -> LabelledModel:
        if self._result is None:
            raise ValueError("this Completer is not fitted; call fit first")
        return self._result

    def _located(self, coordinates: Any, unknown: str) -> tuple[np.ndarray, bool]:
        """Positions, and whether they may lie ahead, as only those that came as labels may."""
        check_choice("`unknown`", unknown, ("error", "average"))
        indices = queries.resolve(self.axes, coordinates, unknown=unknown == "average")
        return indices, queries.are_labels(coordinates)

    def _gaps(self, source: Source, extent: Extent) -> np.ndarray:
        cells = source.gaps(extent)
        if self._result is None and (len(cells) or not len(source.data)):
            self.fit(source)
        warn_of(source.data)
        return cells


def complete(
    data: Any, interval: float | None = None, marks: bool | None = None, **settings: Any
) -> Any:
    """Fill the gaps of an array, tensor or DataFrame. Observed cells come back unchanged.

    The result has the input's type and shape. A DataFrame whose `modes` or `value` is named also
    gets rows for its missing time steps and, unless `marks` is False, columns that mark the filled
    cells; `interval` adds columns for an interval of that level.

    The settings are those of `read`, of `Extent` and of `Completer`.
    """
    extent, marks = fill_settings(data, settings, interval, marks)
    layout = vars(take_settings(ReadOptions, settings))
    completer = Completer(**settings)
    source = open_source(data, completer.read_options(**layout))
    return source.filled(completer.impute(source, extent, interval, marks))
