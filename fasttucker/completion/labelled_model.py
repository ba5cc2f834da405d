"""A fitted predictor together with its labels, its record and the form of its data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numba import NumbaError

from fasttucker.completion import folding
from fasttucker.completion.analysis.series import axis_length
from fasttucker.completion.analysis.structure import in_steps
from fasttucker.completion.arrival import Arrival, holds_other_records
from fasttucker.completion.drift import MIN_AFTER, followed
from fasttucker.completion.fit import fit_predictor
from fasttucker.completion.labelling import labelled_report, with_hints
from fasttucker.completion.options import Options, check_device
from fasttucker.completion.persistence.codec import decode, encode
from fasttucker.completion.persistence.model_file import read_model, write_model
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.report import FitRecord
from fasttucker.data.observations import Observations
from fasttucker.io.features import mode_features
from fasttucker.io.labels.alignment import Alignment, align
from fasttucker.io.labels.axes import Axis
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.notes import naming
from fasttucker.io.options import Extent
from fasttucker.io.schema import Schema
from fasttucker.io.source import Source
from fasttucker.training.progress import Report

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
            entries, with_hints(options, data), progress, _wanted(source)
        )
        return cls(predictor, record, data.axes, source.schema(), data.summary())

    @property
    def report(self) -> dict[str, Any]:
        return labelled_report(self.record.report, self.axes, self.summary)

    def given(
        self, data: Labelled, cells: np.ndarray, options: Options, unrelated: bool = False
    ) -> tuple[Predictor, np.ndarray]:
        """A predictor that knows `data`, and the coordinates in it of those cells of the data."""
        alignment, arrival = self._aligned(data, options)
        local, at, later = folding.conditioned(
            self.predictor, arrival, alignment.coordinates(cells), unrelated
        )
        steps = len(later) * axis_length(local.shape, local.gaps.axis[1:])
        return followed(local, later) if steps >= MIN_AFTER else local, at

    def updated(self, source: Source, options: Options) -> "LabelledModel":
        alignment, arrival = self._aligned(source.data, options)
        mode = self.predictor.metadata.records
        # Unlabelled rows that are not the fitted rows over again are the next ones.
        shorter = [
            m for m, rows in enumerate(alignment.rows) if len(rows) < self.predictor.shape[m]
        ]
        along = shorter[0] if len(shorter) == 1 else mode
        is_placed = alignment.by_position[along] and source.data.is_laid_out
        if is_placed and holds_other_records(self.predictor, arrival, along in shorter):
            alignment, arrival = self._aligned(source.data, options, following=(along,))
        predictor, record = followed(*folding.updated(self.predictor, arrival)), self.record
        if any(moved is not None for moved in arrival.moved):
            record = record.with_rows_moved(arrival.moved)
        modes = [
            old | {"size": size}
            for old, size in zip(self.summary["modes"], predictor.shape, strict=True)
        ]
        entries = (
            len(predictor.known.data)
            if predictor.known
            else self.summary["entries"] + len(source.data)
        )
        changes = {
            "shape": list(predictor.shape),
            "modes": modes,
            "entries": entries,
            "notes": source.data.notes,
        }
        summary = (
            self.summary
            | changes
            | {"density": entries / float(np.prod(predictor.shape, dtype=float))}
        )
        return LabelledModel(
            predictor, record, alignment.axes, self.schema.updated(source.schema()), summary
        )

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
                predictor, axes = (
                    Predictor.restore(state["predictor"], device),
                    tuple(map(Axis.from_state, state["axes"])),
                )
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
        self, data: Labelled, options: Options, following: tuple[int, ...] = ()
    ) -> tuple[Alignment, Arrival]:
        metadata, known = self.predictor.metadata, self.predictor.known
        alignment = align(self.axes, data, following, metadata.ordered)
        axes, positions = alignment.axes, {}
        for mode in metadata.ordered:
            if not axes[mode].even:
                positions[mode] = in_steps(axes[mode].positions)
            elif known and (given := known.positions.get(mode)) is not None:
                positions[mode] = np.append(
                    given, given[-1] + np.arange(1, len(axes[mode]) - len(given) + 1)
                )
        features = {}
        if metadata.features and (alignment.shape != self.predictor.shape or data.features):
            features = mode_features(data, options.features, axes)
        for mode, old in metadata.features.items():
            if (table := features.get(mode)) is None or table.shape[1] != old.shape[1]:
                table = features[mode] = np.full((len(axes[mode]), old.shape[1]), np.nan)
            moved = alignment.moved[mode]
            rows = np.arange(len(old)) if moved is None else moved
            table[rows] = np.where(np.isnan(old), table[rows], old)
        entries = Observations(
            alignment.coordinates(data.indices), data.values, alignment.shape, True
        )
        by_position = alignment.by_position[metadata.records]
        return alignment, Arrival(entries, alignment.moved, positions, features, by_position)


def _wanted(source: Source) -> np.ndarray | None:
    """The cells of a table that are gaps, as a shop's closed hours are not."""
    if source.data.schema.others is None:
        return None
    notes = list(source.data.notes)
    try:
        return source.gaps(Extent())
    except ValueError:  # Too many to fill at once.
        return None
    finally:
        source.data.notes[:] = notes
