"""What a fit chose and how well it did, as plain data for JSON."""

from typing import Any

import numpy as np

from fasttucker import metrics
from fasttucker.completion.ensemble import Ensemble, with_stand_in
from fasttucker.completion.members import Bench
from fasttucker.completion.structure import Structure
from fasttucker.data.observations import Observations

_MAX_LISTED = 1000


def describe_ensemble(ensemble: Ensemble, structure: Structure, bench: Bench) -> dict[str, Any]:
    """Weights are averaged over the held-out entries."""
    shares = ensemble.weights[bench.kinds, ensemble.variables.of(bench.truth.indices)].mean(axis=0)
    names = [*(member.name for member in ensemble.members), "linear"]
    leader = ensemble.members[shares[:-1].argmax()]
    pattern = ensemble.pattern
    return {
        "blend": {name: round(float(x), 3) for name, x in zip(names, shares, strict=True) if x},
        "transform": leader.transform.name,
        "correction": [list(stage.smoother.axis) for stage in leader.stages],
        "ordered_modes": list(structure.ordered),
        "interpolation_axis": list(ensemble.axis),
        "variable_mode": structure.variables.mode,
        "scale_slices": structure.units.mode is not None,
        "gaps": pattern.kind,
        "gap_mode": None if pattern.kind == "random" else pattern.mode,
    }


def describe_errors(
    bench: Bench, predicted: np.ndarray, interpolated: np.ndarray
) -> dict[str, Any]:
    """Errors overall and by variable. Interpolation gives an empty series the mean."""
    truth, variables = bench.truth, bench.structure.variables
    train = bench.folds[0].known.data
    means = variables.spread(variables.means(train.indices, train.values), truth.indices)
    lines = None if np.isnan(interpolated).all() else with_stand_in(interpolated, means)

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
