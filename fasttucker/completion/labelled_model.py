"""A fitted predictor together with its labels, its record and the schema of its data."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numba import NumbaError

from fasttucker.completion.analysis.structure import in_steps
from fasttucker.completion.batch import Batch, matches, values_at
from fasttucker.completion.fit import fit_predictor
from fasttucker.completion.labelling import labelled_report, labels_at, with_hints
from fasttucker.completion.options import NETWORKS, Options, check_device
from fasttucker.completion.persistence.codec import decode, encode
from fasttucker.completion.persistence.model_file import read_model, write_model
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.report import FitRecord
from fasttucker.completion.update import append, apply
from fasttucker.data.observations import Observations
from fasttucker.io.features import mode_features
from fasttucker.io.labels.alignment import Alignment, align
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import Assumption, naming
from fasttucker.io.schema import Schema
from fasttucker.io.source import Source
from fasttucker.io.text.cells import listing
from fasttucker.training.progress import Report

# A model is fitted again when its entries have grown by this factor.
_GROWTH = 1.25
_DAMAGE = (ArithmeticError, AttributeError, LookupError, NumbaError, RuntimeError, TypeError)


@dataclass(frozen=True)
class LabelledModel:
    """`summary` tells what was read."""

    predictor: Predictor
    record: FitRecord
    axes: tuple[Axis, ...]
    schema: Schema
    summary: dict[str, Any]

    @classmethod
    def fit(
        cls, source: Source, options: Options, progress: bool | Report | None
    ) -> "LabelledModel":
        data = source.data
        entries = Observations(data.indices, data.values, data.shape, assume_unique=True)
        predictor, record = fit_predictor(
            entries, with_hints(options, data), progress, source.wanted()
        )
        return cls(predictor, record, data.axes, source.schema(), data.summary())

    @property
    def report(self) -> dict[str, Any]:
        return labelled_report(self.record.report, self.axes, self.summary)

    def given(
        self, data: Labelled, cells: np.ndarray, options: Options, unrelated: bool = False
    ) -> tuple[Predictor, np.ndarray]:
        """A predictor that knows `data`, and the coordinates in it of those cells of the data."""
        alignment, batch = self._aligned(data, options)
        by_position = alignment.by_position[self.predictor.metadata.records]
        batch = replace(batch, is_unrelated=unrelated)
        return apply(batch, alignment.coordinates(cells), options, by_position, False)

    def known_ahead(
        self, given: Labelled, blank: Labelled, cells: np.ndarray, options: Options
    ) -> tuple[Predictor, np.ndarray, np.ndarray]:
        """The same for cells of the `blank` next steps, and their `given` values or NaN."""
        records = self.predictor.metadata.records
        batch = self._aligned(given, options, (records,))[1]
        cells = align(self.axes, blank).coordinates(cells)
        values = values_at(batch.data, cells)
        if records in batch.moved or np.isnan(values).all():
            raise ValueError("`given` must hold values for the steps that are forecast")
        if not batch.grows_only(records):
            raise ValueError("`given` has a label that the model lacks")
        return *apply(batch, cells, options, False, True), values

    def updated(self, source: Source, options: Options, refit: bool) -> "LabelledModel":
        """It tells what it did in the notes of the source's data."""
        data = source.data
        fitted = self.predictor
        alignment, batch = self._aligned(data, options, lasting=True)
        # Unlabelled rows that are not the fitted rows over again are the next ones.
        shorter = [m for m, rows in enumerate(alignment.rows) if len(rows) < fitted.shape[m]]
        along = shorter[0] if len(shorter) == 1 else fitted.metadata.records
        is_open = alignment.by_position[along] and data.is_laid_out
        # A model that kept no entries still has a sample of their values.
        recurs = np.isin(self.record.held_out[0].astype("f"), data.values.astype("f")).mean() > 0.5
        is_new = not (fitted.known or (recurs and along not in shorter))
        if is_open and (is_new or batch.is_other_record()):
            alignment, batch = self._aligned(data, options, (along,))
        axes = alignment.axes
        predictor = append(batch, options)
        record = self.record.updated(predictor, batch.moved)
        notes = _notes(batch, predictor, self.axes, axes)
        schema = self.schema.updated(source.schema())
        entries = self.summary["entries"] + len(data)
        if predictor.known:
            entries = len(predictor.known.data) + len(predictor.outliers)
            # The record grows by a share between fits, so their mean cost follows the new entries.
            is_due = entries >= _GROWTH * predictor.metadata.fitted_entries
            if refit and is_due and options.model not in NETWORKS:
                try:
                    predictor, record = _refitted(predictor, axes, schema, options)
                    notes.append(f"fitted again, on all {entries:,} values")
                except ValueError as error:  # The new entries must still be kept.
                    notes.append(Assumption(f"could not fit again: {error}"))
        data.notes += notes
        summary = self.summary | {
            "shape": list(predictor.shape),
            "modes": [
                old | {"size": len(x)} for old, x in zip(self.summary["modes"], axes, strict=True)
            ],
            "entries": entries,
            "density": entries / math.prod(predictor.shape),
            "notes": list(map(str, data.notes)),
        }
        return LabelledModel(predictor, record, axes, schema, summary)

    def save(self, path: Path, options: Options) -> None:
        state = {
            "predictor": encode(self.predictor),
            "record": encode(self.record),
            "axes": [axis.state() for axis in self.axes],
            "form": self.schema.state(),
            "data": self.summary,
            "options": options.state(),
        }
        write_model(path, state)

    @classmethod
    def load(cls, path: Path, device: Any) -> tuple["LabelledModel", Options]:
        check_device(device)
        with naming(path):
            try:
                state = read_model(path)
                predictor = Predictor.restore(state["predictor"], device)
                axes = tuple(map(Axis.from_state, state["axes"]))
                predictor.check()
                model = cls(
                    predictor,
                    decode(FitRecord, state["record"]),
                    axes,
                    Schema.from_state(state["form"]),
                    state["data"],
                )
                if tuple(map(len, axes)) != predictor.shape or not (
                    model.schema.value.strip() and model.report
                ):
                    raise ValueError("the saved model is damaged: its labels do not fit it")
                return model, Options.from_state(state["options"], device)
            except _DAMAGE as error:
                raise ValueError(f"the saved model is damaged: {error!r}") from error

    def _aligned(
        self,
        data: Labelled,
        options: Options,
        following: tuple[int, ...] = (),
        lasting: bool = False,
    ) -> tuple[Alignment, Batch]:
        metadata = self.predictor.metadata
        alignment = align(self.axes, data, following, metadata.ordered, lasting=lasting)
        axes = alignment.axes
        positions = {m: in_steps(axes[m].positions) for m in metadata.ordered if not axes[m].even}
        features = mode_features(data, options.features, axes) if metadata.features else {}
        indices = alignment.coordinates(data.indices)
        entries = Observations(indices, data.values, alignment.shape, assume_unique=True)
        batch = Batch.of(self.predictor, entries, alignment.moved)
        return alignment, replace(batch, positions=positions, features=features)


def _refitted(
    predictor: Predictor, axes: tuple[Axis, ...], schema: Schema, options: Options
) -> tuple[Predictor, FitRecord]:
    """A fit to all the readings, with the same roles for the modes."""
    assert predictor.known is not None
    readings = Batch.empty(predictor, predictor.shape).readings(range(max(predictor.shape)))
    mode = predictor.types.variables.mode
    data = Labelled(readings.indices, readings.values, axes, schema, mode, assume_unique=True)
    hints = with_hints(
        replace(options, features=None, time=options.time or predictor.gaps.axis), data
    )
    layout = {"features": predictor.metadata.features, "positions": predictor.known.positions}
    return fit_predictor(readings, replace(hints, **layout), False)  # type: ignore[arg-type]


def _notes(
    batch: Batch, after: Predictor, old: tuple[Axis, ...], axes: tuple[Axis, ...]
) -> list[str]:
    """Warnings of an update's new labels, outliers and level shifts."""
    found = {
        f"new labels of {axis.name!r}": axis.labels.difference(was.labels, sort=False).tolist()
        for mode, (was, axis) in enumerate(zip(old, axes, strict=True))
        if len(axis) > len(was)
        and axis.kind != "index"
        and not (axis.time or mode in after.gaps.axis)
    }
    for text, before, now in (
        ("readings kept aside as outliers", batch.outliers, after.outliers),
        ("level shifts", batch.shifts, after.shifts),
    ):
        cells = now.cells[matches(before.cells, now.cells) < 0]
        found[text] = [" ".join(labels_at(axes, cell)) for cell in cells]
    return [Assumption(f"{text}: {listing(names, 5)}") for text, names in found.items() if names]
