"""The whole task, in the user's own labels and units."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numba import NumbaError

from fasttucker import metrics
from fasttucker.completion.fit import fit_predictor
from fasttucker.completion.labelling import labelled_report, with_hints
from fasttucker.completion.model_file import read_model, write_model
from fasttucker.completion.options import Options, check_device
from fasttucker.completion.predictor import Predictor
from fasttucker.data.observations import Observations
from fasttucker.io.files import naming
from fasttucker.io.form import Form
from fasttucker.io.labels import queries
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import warn_of
from fasttucker.io.options import Extent, ReadOptions, take_settings
from fasttucker.io.read import fill_settings, open_like, open_source, read
from fasttucker.io.source import Fill, Source
from fasttucker.training.history import History
from fasttucker.training.progress import Report

_DAMAGE = (ArithmeticError, AttributeError, LookupError, NumbaError, RuntimeError, TypeError)


class _Fitted(NamedTuple):
    """A model, its labels, and a summary of the data that it was fitted to."""

    predictor: Predictor
    axes: tuple[Axis, ...]
    summary: dict[str, Any]


class Completer:
    """Fits a model to a table, array or file, and predicts its missing entries.

    Args:
        model: "auto", "bayes", "interpolate", or one of the papers' models: "kabin", "neutucf",
            "cp", "tgl", "costco", "ncf", "neumf".
        rank: One number, or one per mode for the Tucker models. None leaves it to the model.
        transform: "auto", "none", "sqrt", "log" or "log1p".
        device: Where the papers' models train and predict.
        progress: A bool, or a function of (epoch, train loss, validation loss). None shows a bar
            on a terminal.
        **options: The other fields of `Options`, such as `bounds` and `epochs`.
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
        self._result: _Fitted | None = None

    def __repr__(self) -> str:
        shape = "×".join(map(str, self.predictor.shape)) if self._result else "not fitted"
        return f"Completer({self.options.model!r}, {shape})"

    def fit(self, data: Any, **layout: Any) -> Self:
        """Fit to anything that `read` takes, with its keywords, such as `modes` and `value`.

        After Ctrl-C, one of the papers' models holds its best epoch so far.
        """
        observed = read(data, **layout)
        entries = Observations(
            observed.indices, observed.values, observed.shape, assume_unique=True
        )
        predictor = fit_predictor(entries, with_hints(self.options, observed), self.progress)
        self._result = _Fitted(predictor, observed.axes, observed.summary())
        if predictor.report.get("interrupted"):
            raise KeyboardInterrupt
        return self

    def predict(self, coordinates: Any) -> np.ndarray:
        """(n,) values for a DataFrame of labels, Observations, or (n, order) zero-based indices."""
        return self.predictor.predict(queries.resolve(self.axes, coordinates))

    def interval(self, coordinates: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """(low, high), between which a share `level` of the true values is expected to lie."""
        return self.predictor.interval(queries.resolve(self.axes, coordinates), level)

    def score(self, test: Any, **layout: Any) -> dict[str, float]:
        """MAE, RMSE, MRE and NRE on known entries. A table has the fitted one's columns."""
        known = self.open(test, **layout).data
        return metrics.score(known.values, self.predict(known))

    def complete(
        self, data: Any, interval: float | None = None, marks: bool | None = None, **settings: Any
    ) -> Any:
        """`data` with its gaps filled by this fitted model; see the function `complete`."""
        extent, marks = fill_settings(data, settings, interval, marks)
        source = self.open(data, **settings)
        return source.filled(self.impute(source, extent, interval, marks))

    def impute(self, source: Source, extent: Extent, level: float | None, marks: bool) -> Fill:
        """Values for the gaps of a source. An unfitted model is first fitted to it, if need be."""
        cells = source.gaps(extent)
        if self._result is None and (len(cells) or not len(source.data)):
            self.fit(source.data)
        warn_of(source.data)
        return self.fill(source.data, cells, level, marks)

    def fill(self, data: Labelled, cells: np.ndarray, level: float | None, marks: bool) -> Fill:
        """Values for some coordinates of `data`, whose labels the model knows."""
        if not len(cells):
            return Fill(cells, np.zeros(0), (np.zeros(0), np.zeros(0)) if level else None, marks)
        rows = queries.translate(self.axes, data.axes, cells)
        ends = None if level is None else self.predictor.interval(rows, level)
        return Fill(cells, self.predictor.predict(rows), ends, marks)

    def open(self, data: Any, **layout: Any) -> Source:
        """Read other data the way the fitted data was read."""
        return open_like(
            data, ReadOptions(**layout), self.axes, Form(self._fitted.summary["value"])
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        predictor, axes, summary = self._fitted
        state = {
            "predictor": predictor.state(),
            "axes": [axis.state() for axis in axes],
            "data": summary,
            "options": self.options.state(),
        }
        write_model(Path(path), state)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: Any = None) -> Self:
        """Read what `save` wrote. No code in the file is ever run."""
        check_device(device)
        completer, file = cls(), Path(path).expanduser()
        with naming(file):
            try:
                state = read_model(file)
                predictor = Predictor.from_state(state["predictor"], device)
                predictor.check()
                axes = tuple(map(Axis.from_state, state["axes"]))
                if tuple(map(len, axes)) != predictor.shape or not state["data"]["value"].strip():
                    raise ValueError("the saved model is damaged: its labels do not fit it")
                labelled_report(predictor.report, axes, state["data"])
                completer.options = Options.from_state(state["options"], device)
            except _DAMAGE as error:
                raise ValueError(f"the saved model is damaged: {error!r}") from error
        completer._result = _Fitted(predictor, axes, state["data"])
        return completer

    @property
    def is_fitted(self) -> bool:
        return self._result is not None

    @property
    def report(self) -> dict[str, Any]:
        """What was read, what was chosen, the held-out errors and the suspects, ready for JSON."""
        return labelled_report(self.predictor.report, self.axes, self._fitted.summary)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Each mode's `name` and `labels`."""
        return self._fitted.axes

    @property
    def history(self) -> History:
        return self.predictor.history

    @property
    def model(self) -> Any:
        """The torch module of one of the papers' models. It predicts transformed values."""
        return self.predictor.model

    @property
    def predictor(self) -> Predictor:
        return self._fitted.predictor

    @property
    def _fitted(self) -> _Fitted:
        if self._result is None:
            raise ValueError("this Completer is not fitted; call fit first")
        return self._result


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
    layout = take_settings(ReadOptions, settings)
    completer, source = Completer(**settings), open_source(data, layout)
    return source.filled(completer.impute(source, extent, interval, marks))
