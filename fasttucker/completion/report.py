"""What a fit chose and how well it did. docs/auto.md lists the report's keys."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttucker.completion.analysis.gaps import FAMILIES, FAMILY_OF_KIND
from fasttucker.completion.analysis.series import at_steps, axis_length
from fasttucker.completion.components.protocol import Search
from fasttucker.completion.predictor import Predictor
from fasttucker.completion.validation.folds import Validation
from fasttucker.data.observations import Observations
from fasttucker.training.history import History

_MAX_LISTED, _KEPT_HELD_OUT = 1000, 5000
# Above this, a model is reported without interpolation's error, which costs a sort.
_MAX_COMPARED_ENTRIES = 5_000_000
_SAMPLED_CELLS, _LEVELS = 1000, (np.arange(200)[:, None] + 0.5) / 100 - 1


@dataclass(frozen=True)
class FitRecord:
    """`report` is ready for JSON. `held_out` is (actual, predicted) for some validation entries."""

    report: dict[str, Any]
    history: History
    held_out: tuple[np.ndarray, np.ndarray]

    def with_rows_moved(self, moved: tuple[np.ndarray | None, ...]) -> "FitRecord":
        def place(mode: int, row: int) -> int:
            return row if (rows := moved[mode]) is None else int(rows[row])

        report, mode = copy.deepcopy(self.report), self.report["variable_mode"]
        for suspect in report["suspects"]:
            suspect["index"] = [place(*at) for at in enumerate(suspect["index"])]
        for errors in report["validation"]["variables"]:
            errors["row"] = place(mode, errors["row"])
        return FitRecord(report, self.history, self.held_out)


def describe(
    predictor: Predictor, search: Search, validation: Validation, predicted: np.ndarray,
    wild: Observations, expected: np.ndarray,
) -> FitRecord:  # fmt: skip
    structure, truth, mixture = validation.structure, validation.truth, predictor.blends[0].mixture
    at = validation.kinds, mixture.variables.of(truth.indices)
    shares = {
        name: np.average(x[at], weights=validation.relevance) for name, x in mixture.weights.items()
    }
    leaders = sorted(predictor.blends[0].components, key=lambda name: shares.get(name, 0))
    kind, mode = validation.holdouts.pattern
    worst = np.argsort(-np.abs(wild.values - expected), kind="stable")[:_MAX_LISTED]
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
        "kinds": list(predictor.meanings.kinds[:_MAX_LISTED]),
        "gaps": kind,
        "gap_mode": mode,
        "validation": _errors(predictor, validation, predicted),
        "suspect_count": len(wild),
        "suspects": [
            {
                "index": wild.indices[at].tolist(),
                "value": float(wild.values[at]),
                "expected": float(expected[at]),
            }
            for at in worst
        ],
    }
    step = -(-len(truth) // _KEPT_HELD_OUT)
    return FitRecord(report, search.history, (truth.values[::step], predicted[::step]))


def _errors(predictor: Predictor, validation: Validation, predicted: np.ndarray) -> dict[str, Any]:
    """The errors to expect in the real gaps: overall, by variable and by family of gap."""
    truth, variables, record = (
        validation.truth,
        validation.structure.variables,
        validation.holdouts.record,
    )
    errors, rows = predictor.meanings.errors(truth, predicted), variables.of(truth.indices)
    weights, families = validation.relevance.copy(), FAMILY_OF_KIND[validation.kinds]
    if (wanted := validation.gaps_by_variable) is not None:
        weights *= (wanted / (np.bincount(rows, weights, len(wanted)) + 1e-9))[rows]
    weights *= (validation.holdouts.real_gaps[1] + 1e-3 if record else 1) / (weights.sum() + 1e-300)
    absolute, squared, lines = (
        np.abs(errors),
        errors**2,
        _interpolation_errors(predictor, validation),
    )
    for family, cells, count in _beyond_reach(predictor, validation) if record else ():
        fills, ends = predictor.estimate(cells, _LEVELS)
        absolute = np.append(absolute, np.abs(ends - fills).mean(axis=0))
        squared = np.append(squared, ((ends - fills) ** 2).mean(axis=0))
        rows, families = (
            np.append(rows, variables.of(cells)),
            np.append(families, [family] * len(cells)),
        )
        weights = np.append(weights, np.full(len(cells), count / len(cells)))

    def summary(part: np.ndarray, own: np.ndarray = weights) -> dict[str, Any]:
        held, own = part[part < len(truth)], own + 1e-12 * (own.mean() or 1)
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
    truth, structure, train = validation.truth, validation.structure, validation.folds[0].known.data
    if not structure.axes or len(train) > _MAX_COMPARED_ENTRIES:
        return None
    means = structure.variables.spread(
        structure.variables.means(train.indices, train.values), truth.indices
    )
    lines = np.concatenate(
        [x.known.interpolate(structure.axes[0], x.valid.indices, True) for x in validation.folds]
    )
    return predictor.meanings.errors(truth, np.where(np.isnan(lines), means, lines))


def _beyond_reach(
    predictor: Predictor, validation: Validation
) -> list[tuple[int, np.ndarray, float]]:
    """Real gaps that no fold imitates: their family, a sample of their cells, and their number."""
    shape, axis, rng, found = predictor.shape, predictor.gaps.axis, np.random.default_rng(0), []
    heads, (first, last) = validation.holdouts.known.along(axis).heads, predictor.metadata.span
    if outside := axis_length(shape, axis) - (last - first + 1):
        steps = (last + 1 + rng.integers(outside, size=_SAMPLED_CELLS)) % axis_length(shape, axis)
        cells = at_steps(heads[rng.integers(len(heads), size=len(steps))], shape, axis, steps)
        found.append((len(FAMILIES), cells, float(outside * len(heads))))
    for mode, sparse, *_ in predictor.metadata.sparse_rows(predictor.calibration.row_counts):
        cells = rng.integers(shape, size=(_SAMPLED_CELLS, len(shape)))
        cells[:, mode] = rng.choice(np.flatnonzero(sparse)[:20], len(cells))
        found.append((len(FAMILIES) - 1, cells, float(sparse.mean() * math.prod(shape))))
    return found
