"""What a fit chose and how well it did, as plain data for JSON."""

from typing import Any

import numpy as np

from fasttucker import metrics
from fasttucker.completion.blend import Blend, with_stand_in
from fasttucker.completion.components.protocol import Candidate
from fasttucker.completion.validation.folds import Validation
from fasttucker.completion.validation.holdout import GapPattern
from fasttucker.data.observations import Observations

_MAX_LISTED = 1000
# Above this, a model is reported without interpolation's error, which costs a sort.
_MAX_COMPARED_ENTRIES = 5_000_000


def describe_blend(
    blend: Blend, chosen: dict[str, Candidate], pattern: GapPattern, validation: Validation
) -> dict[str, Any]:
    """Weights are averaged over the held-out entries."""
    structure = validation.structure
    at = validation.kinds, blend.variables.of(validation.truth.indices)
    shares = {name: float(weights[at].mean()) for name, weights in blend.weights.items()}
    leader = max((name for name in shares if chosen[name].choices), key=shares.__getitem__)
    return {
        "blend": {name: round(share, 3) for name, share in shares.items() if share},
        **chosen[leader].choices,
        "ordered_modes": list(structure.ordered),
        "interpolation_axis": list(structure.axis),
        "variable_mode": structure.variables.mode,
        "scale_slices": structure.units.mode is not None,
        "gaps": pattern.kind,
        "gap_mode": None if pattern.kind == "random" else pattern.mode,
    }


def describe_errors(validation: Validation, predicted: np.ndarray) -> dict[str, Any]:
    """Errors overall and by variable. Interpolation gives an empty series the mean."""
    truth, variables = validation.truth, validation.structure.variables
    train = validation.folds[0].known.data
    means = variables.spread(variables.means(train.indices, train.values), truth.indices)
    axis, lines = validation.structure.axis, None
    if axis and len(train) <= _MAX_COMPARED_ENTRIES:
        parts = [x.known.interpolate(axis, x.valid.indices, True) for x in validation.folds]
        lines = with_stand_in(np.concatenate(parts), means)

    def errors(part: np.ndarray) -> dict[str, Any]:
        actual = truth.values[part]
        return {
            "entries": len(actual),
            "mae": metrics.mae(actual, predicted[part]),
            "rmse": metrics.rmse(actual, predicted[part]),
            "interpolation_rmse": None if lines is None else metrics.rmse(actual, lines[part]),
        }

    rows = variables.of(truth.indices)
    listed = [] if variables.mode is None else np.unique(rows)[:_MAX_LISTED].tolist()
    by_variable = [{"row": row, **errors(rows == row)} for row in listed]
    return {**errors(np.arange(len(truth))), "variables": by_variable}


def describe_suspects(wild: Observations, expected: np.ndarray) -> dict[str, Any]:
    """The count of readings left out, and those furthest from their predictions."""
    worst = np.argsort(-np.abs(wild.values - expected), kind="stable")[:_MAX_LISTED]
    listed = [
        {
            "index": wild.indices[at].tolist(),
            "value": float(wild.values[at]),
            "expected": float(expected[at]),
        }
        for at in worst
    ]
    return {"suspect_count": len(wild), "suspects": listed}
