"""What a fit chose and how well it did. docs/auto.md lists the report's keys."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fasttucker.completion.analysis.gaps import FAMILIES, FAMILY_OF_KIND
from fasttucker.completion.analysis.series import steps_along
from fasttucker.completion.components.protocol import Search
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.validation.folds import Validation
from fasttucker.training.history import History

_MAX_LISTED = 1000
_KEPT_HELD_OUT = 5000
# Above this, a model is reported without interpolation's error, which costs a sort.
_MAX_COMPARED_ENTRIES = 5_000_000
_SAMPLED_CELLS = 1000
_LEVELS = (np.arange(200)[:, None] + 0.5) / 100 - 1


@dataclass(frozen=True)
class FitRecord:
    """`report` is ready for JSON. `held_out` is (actual, predicted) for some validation entries."""

    report: dict[str, Any]
    history: History
    held_out: tuple[np.ndarray, np.ndarray]

    def updated(self, predictor: Predictor, moved: dict[int, np.ndarray]) -> "FitRecord":
        report = self.report | interventions(predictor)
        report["kinds"] = list(predictor.types.kinds[:_MAX_LISTED])
        if (rows := moved.get(report["variable_mode"])) is not None:
            variables = [
                x | {"row": int(rows[x["row"]])} for x in report["validation"]["variables"]
            ]
            report["validation"] = report["validation"] | {"variables": variables}
        return replace(self, report=report)


def interventions(predictor: Predictor) -> dict[str, Any]:
    """The report's keys for the largest outliers and the latest level shifts."""
    outliers = predictor.outliers
    worst = outliers.take(np.argsort(-np.abs(outliers.sizes), kind="stable")[:_MAX_LISTED])
    suspects, shifts = (
        zip(*(x.tolist() for x in vars(own).values()), strict=True)
        for own in (worst, predictor.shifts)
    )
    return {
        "suspect_count": len(outliers),
        "suspects": [{"index": at, "value": x, "expected": x - size} for at, x, size in suspects],
        "level_shifts": [{"index": at, "size": size} for at, _, size in shifts][-_MAX_LISTED:],
    }


def describe(
    predictor: Predictor, search: Search, validation: Validation, predicted: np.ndarray
) -> FitRecord:
    structure = validation.structure
    truth = validation.truth
    mixture = predictor.blends[0].mixture
    at = validation.kinds, mixture.variables.of(truth.indices)
    shares = {
        name: np.average(x[at], weights=validation.relevance) for name, x in mixture.weights.items()
    }
    leaders = sorted(predictor.blends[0].components, key=lambda name: shares.get(name, 0))
    kind, mode = validation.holdouts.pattern
    report = {
        "model": search.options.model,
        **search.choices,
        "blend": {name: round(float(share), 3) for name, share in shares.items()},
        **{"transform": "none", "correction": []},
        # Those of the heaviest component that made any.
        **{key: x for name in leaders for key, x in search.candidates[name].choices.items()},
        "ordered_modes": list(structure.ordered),
        "interpolation_axis": list((*structure.axes, ())[0]),
        "time_axis": list(structure.axis),
        "periods": list(structure.periods),
        "variable_mode": structure.variables.mode,
        "scale_slices": structure.units.mode is not None,
        "kinds": list(predictor.types.kinds[:_MAX_LISTED]),
        "gaps": kind,
        "gap_mode": mode,
        "validation": _errors(predictor, validation, predicted),
        **interventions(predictor),
    }
    step = -(-len(truth) // _KEPT_HELD_OUT)
    return FitRecord(report, search.history, (truth.values[::step], predicted[::step]))


def _errors(predictor: Predictor, validation: Validation, predicted: np.ndarray) -> dict[str, Any]:
    """The errors to expect in the real gaps: overall, by variable and by family of gap."""
    truth = validation.truth
    variables = validation.structure.variables
    record = validation.holdouts.record
    errors = predictor.types.errors(truth, predicted)
    rows = variables.of(truth.indices)
    weights = validation.relevance.copy()
    families = FAMILY_OF_KIND[validation.kinds]
    if (wanted := validation.gaps_by_variable) is not None:
        weights *= (wanted / (np.bincount(rows, weights, len(wanted)) + 1e-9))[rows]
    weights *= (validation.holdouts.real_gaps[1] + 1e-3 if record else 1) / (weights.sum() + 1e-300)
    absolute = np.abs(errors)
    squared = errors**2
    lines = _interpolation_errors(predictor, validation)
    for family, cells, count in _beyond_reach(predictor, validation) if record else ():
        fills, ends = predictor.estimate(cells, _LEVELS)
        absolute = np.append(absolute, np.abs(ends - fills).mean(axis=0))
        squared = np.append(squared, ((ends - fills) ** 2).mean(axis=0))
        rows = np.append(rows, variables.of(cells))
        families = np.append(families, [family] * len(cells))
        weights = np.append(weights, np.full(len(cells), count / len(cells)))

    def summary(part: np.ndarray, own: np.ndarray = weights) -> dict[str, Any]:
        held = part[part < len(truth)]
        own = own + 1e-12 * (own.mean() or 1)
        compared = lines is not None and len(held)
        return {
            "entries": len(held),
            "mae": float(np.average(absolute[part], weights=own[part])),
            "rmse": math.sqrt(np.average(squared[part], weights=own[part])),
            "interpolation_rmse": math.sqrt(np.average(lines[held] ** 2, weights=own[held]))
            if lines is not None and compared
            else None,
        }

    listed = [] if variables.mode is None else np.unique(rows)[:_MAX_LISTED].tolist()
    names = (*FAMILIES, "outside the record")
    by_family = [
        {
            "kind": names[x],
            "share": round(float(weights[families == x].sum() / (weights.sum() or 1)), 3),
        }
        | summary(np.flatnonzero(families == x))
        for x in np.unique(families)
    ]
    by_variable = [{"row": row, **summary(np.flatnonzero(rows == row))} for row in listed]
    return {**summary(np.arange(len(rows))), "variables": by_variable, "gaps": by_family}


def _interpolation_errors(predictor: Predictor, validation: Validation) -> np.ndarray | None:
    """Of straight lines with flat ends, and of the mean in an empty series."""
    truth = validation.truth
    structure = validation.structure
    train = validation.folds[0].known.data
    if not structure.axes or len(train) > _MAX_COMPARED_ENTRIES:
        return None
    means = structure.variables.spread(
        structure.variables.means(train.indices, train.values), truth.indices
    )
    lines = np.concatenate(
        [x.known.interpolate(structure.axes[0], x.valid.indices, True) for x in validation.folds]
    )
    return predictor.types.errors(truth, np.where(np.isnan(lines), means, lines))


def _beyond_reach(
    predictor: Predictor, validation: Validation
) -> Iterator[tuple[int, np.ndarray, float]]:
    """Real gaps that no fold imitates: their family, a sample of their cells, and their number."""
    shape = predictor.shape
    axis = predictor.gaps.axis
    rng = np.random.default_rng(0)
    wanted = validation.holdouts.wanted
    cells = rng.integers(shape, size=(50 * _SAMPLED_CELLS, len(shape)))
    if wanted is not None:
        cells = rng.choice(wanted, min(len(cells), 50 * len(wanted)))
    each = (math.prod(shape) if wanted is None else len(wanted)) / max(len(cells), 1)
    steps = steps_along(cells, shape, axis)
    exists = validation.holdouts.known.along(axis).find(cells) >= 0
    groups = [(len(FAMILIES), exists & (steps != steps.clip(*predictor.metadata.span)))]
    for mode, sparse, *_ in predictor.metadata.sparse_rows(predictor.calibration.row_counts):
        groups.append((len(FAMILIES) - 1, sparse[cells[:, mode]]))
    for family, members in groups:
        if members.any():
            yield family, cells[members][:_SAMPLED_CELLS], each * members.sum()
