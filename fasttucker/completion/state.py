"""A pipeline's parts as JSON and arrays, and back. Loading builds only the listed classes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fasttucker.completion.bayes import Posterior
from fasttucker.completion.correction import Stage
from fasttucker.completion.ensemble import Ensemble
from fasttucker.completion.holdout import GapPattern
from fasttucker.completion.intervals import Calibration
from fasttucker.completion.members import Member
from fasttucker.completion.networks import Network
from fasttucker.completion.rows import RowEffects
from fasttucker.completion.series import Known
from fasttucker.completion.smoothers import AcrossFibres, AlongSeries
from fasttucker.completion.transforms import Transform
from fasttucker.completion.variables import Variables
from fasttucker.data.observations import Observations
from fasttucker.training.history import History

# These names and the classes' fields are part of the model file's format.
_CLASSES: dict[str, Any] = {
    "across_fibres": AcrossFibres,
    "along_series": AlongSeries,
    "calibration": Calibration,
    "ensemble": Ensemble,
    "gap_pattern": GapPattern,
    "history": History,
    "known": Known,
    "member": Member,
    "network": Network,
    "observations": Observations,
    "posterior": Posterior,
    "row_effects": RowEffects,
    "stage": Stage,
    "transform": Transform,
    "variables": Variables,
}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def encode(part: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `part`, whose arrays go into `arrays` under names that start with `path`."""
    if isinstance(part, np.ndarray):
        arrays[path] = np.array(part, order="C")
        return {"type": "array", "name": path}
    if isinstance(part, tuple):
        return {
            "type": "tuple",
            "items": [encode(x, f"{path}.{i}", arrays) for i, x in enumerate(part)],
        }
    if isinstance(part, Mapping):
        items = [[key, encode(x, f"{path}.{key}", arrays)] for key, x in part.items()]
        return {"type": "mapping", "items": items}
    if type(part) not in _NAMES:
        return part
    fields = {key: encode(x, f"{path}.{key}", arrays) for key, x in _fields(part).items()}
    return {"type": _NAMES[type(part)], **fields}


def _fields(part: Any) -> dict[str, Any]:
    if isinstance(part, Observations):
        return {"indices": part.indices, "values": part.values, "shape": part.shape}
    if isinstance(part, Network):
        return {"name": part.name, "arguments": part.arguments, "weights": part.weights()}
    return {
        field.name: getattr(part, field.name) for field in dataclasses.fields(part) if field.init
    }


def decode(meta: Any, arrays: Mapping[str, np.ndarray], device: Any) -> Any:
    if not isinstance(meta, dict):
        return meta
    kind = meta["type"]
    if kind == "array":
        array = np.array(arrays[meta["name"]], order="C")
        bound = meta["name"] in ("ensemble.low", "ensemble.high")
        if (np.isnan(array) if bound else ~np.isfinite(array)).any():
            raise ValueError(f"{meta['name']} is not finite")
        return array
    if kind == "tuple":
        return tuple(decode(item, arrays, device) for item in meta["items"])
    if kind == "mapping":
        return {key: decode(item, arrays, device) for key, item in meta["items"]}
    fields = {key: decode(item, arrays, device) for key, item in meta.items() if key != "type"}
    if kind == "network":
        return Network.restored(**fields, device=device)
    return _CLASSES[kind](**fields)
