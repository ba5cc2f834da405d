"""From each version of the model file to the next. A step sees plain data and builds no part."""

import math
from typing import Any

import numpy as np

from fasttucker.completion.persistence.codec import State
from fasttucker.training.gibbs_priors import stationary

# Version 1 told only short gaps from long ones, which are the odd ones of the 16 kinds.
_IS_LONG = np.arange(16) % 2


def _version_1_to_2(content: State, arrays: dict[str, np.ndarray]) -> State:
    """Version 1 tagged every object with a `type`, and kept weights in its members' order."""
    model = {key: _untagged(part) for key, part in content["pipeline"].items()}
    ensemble = model["ensemble"]
    history = model["history"]
    report = model["report"]
    known = ensemble["known"]
    axis = ensemble["axis"]
    count = ensemble["variables"]["count"]
    predictor = {
        "shape": model["shape"],
        "blends": [_blend(ensemble)],
        "meanings": {
            "variables": ensemble["variables"],
            "kinds": ["number"] * count,
            "low": ensemble["low"],
            "high": ensemble["high"],
            "learnt": np.zeros((2, count), bool),
            "dry": np.zeros(count),
            "categories": [],
        },
        "entries": known and known["data"] | {"positions": list(known["positions"].items())},
        "gaps": {"axis": axis, "limits": _limits(ensemble["pattern"])},
        # The blend answered for every fitted cell, so none is left to forecasts or to other rows.
        "outline": {
            "span": [0, math.prod(model["shape"][mode] for mode in axis) - 1],
            "records": axis[0] if axis else int(np.argmax(model["shape"])),
            "reach": 200,
            "ordered": report["ordered_modes"],
            "periods": [],
            "lending": [],
            "features": [],
            "digest": None,
            "wild": [],
        },
        "intervals": _intervals(model["calibration"]),
        "dependence": None,
        "median": False,
        "shifts": {"cells": np.zeros(0, np.int32), "sizes": np.zeros(0)},
    }
    record = {
        "report": report,
        "history": {
            "train": history["train_loss"],
            "valid": history["valid_loss"],
            "best": history["best_epoch"],
        },
        "held_out": dict(zip(("actual", "predicted"), model["held_out"], strict=True)),
    }
    return {
        "predictor": predictor,
        "record": record,
        "axes": [x | {"labels": arrays[f"labels.{m}"]} for m, x in enumerate(content["axes"])],
        "form": {"value": content["data"]["value"], "container": "", "others": None}
        | {key: {} for key in ("sentinels", "categories", "details")},
        "data": content["data"],
        "options": dict(content["options"]["items"]),
    }


def _untagged(part: Any) -> Any:
    if not isinstance(part, dict) or "type" not in part:
        return part
    if part["type"] == "tuple":
        return [_untagged(item) for item in part["items"]]
    if part["type"] == "mapping":
        return {key: _untagged(item) for key, item in part["items"]}
    return {key: _untagged(item) for key, item in part.items() if key != "type"}


def _blend(ensemble: State) -> State:
    parts = {member["name"]: _member(member) for member in ensemble["members"]}
    weights = dict(
        zip([*parts, "linear"], np.moveaxis(ensemble["weights"][_IS_LONG], 2, 0), strict=True)
    )
    if ensemble["known"] is not None and weights["linear"].any():
        parts["linear"] = {"axis": ensemble["axis"]}
    mixture = {
        "weights": {name: weights[name] for name in parts},
        "variables": ensemble["variables"],
        "stand_in": "local" if "local" in parts else next(iter(parts)),
    }
    return {"components": [{"name": x, "state": parts[x]} for x in parts], "mixture": mixture}


def _member(member: State) -> State:
    stages = [
        {"gains": stage["gains"], "period": 1, "covariance": None}
        | {"smoother": "across" if "mode" in stage["smoother"] else "along"}
        | stage["smoother"]
        for stage in member["stages"]
    ]
    base = member["base"] | {"beliefs": None, "loss": {}, "noise": None, "shifts": []}
    return member | {"stages": stages, "base": _effects(base) if "effects" in base else base}


def _effects(effects: State) -> State:
    return effects | {"shrinkage": [1.0] * len(effects["effects"])}


def _limits(pattern: State) -> list[Any]:
    distances = {"random": [], "fibres": [1e300], "blocks": [max(1, pattern["length"] / 8)]}
    limits = [[[pattern["mode"]], distance] for distance in distances[pattern["kind"]]]
    return [[pattern["axis"], 1e300], *limits] if pattern["axis"] else limits


def _intervals(old: State) -> State:
    """Clues were unnamed, two were in units of the typical error, and intervals were symmetric."""
    ones = np.ones((len(old["unit"]), 1))
    largest = np.finfo(float).max
    scales = {
        "level": old["unit"][:, None],
        "thinnest": ones,
        "distance": ones,
        "swing": old["unit"][:, None],
    }
    clues = [
        [name, np.hstack([scale * edges[:-1], ones * largest])]
        for (name, scale), edges in zip(scales.items(), old["edges"], strict=False)
    ]
    return old | {
        "clues": [["long", ones / 2], *clues],
        "log_size": _effects(old["log_size"]),
        "bands": ones * old["band_edges"],
        "groups": np.arange(len(old["scores"])).reshape(2, -1)[_IS_LONG],
        "scores": [{"below": scores, "above": scores} for scores in old["scores"]],
    }


def _version_2_to_3(content: State, arrays: dict[str, np.ndarray]) -> State:
    """Version 3 has the keys and the nesting of the classes' fields."""
    model = content["predictor"]
    old = model["outline"]
    entries = model["entries"]
    if entries:
        entries["data"] = entries["indices"], entries["values"], model["shape"]
    model["known"] = entries
    model["types"] = model["meanings"]
    model["calibration"] = model["intervals"] | {"edges": model["intervals"]["clues"]}
    model["metadata"] = old | {
        "fitted_entries": content["data"]["entries"],
        "donor_modes": old["lending"],
        "features": [[mode, np.where(absent, np.nan, x)] for mode, x, absent in old["features"]],
    }
    order = len(model["shape"])
    shifts = model["shifts"]
    shifts |= {"cells": shifts["cells"].reshape(-1, order), "values": shifts["sizes"]}
    suspects = content["record"]["report"]["suspects"]
    rows = [[*x["index"], x["value"], x["value"] - x["expected"]] for x in suspects]
    table = np.reshape(rows + [[*x, 0] for x in old["wild"]], (-1, order + 2))
    cells = table[:, :order].astype(np.int32)
    model["outliers"] = {"cells": cells, "values": table[:, -2], "sizes": table[:, -1]}
    for blend in model["blends"]:
        blend["components"] = {x["name"]: _component(x["state"]) for x in blend["components"]}
    record = content["record"]
    keys = {"train_loss": "train", "valid_loss": "valid", "best_epoch": "best"}
    record["history"] = {new: record["history"][key] for new, key in keys.items()}
    record["held_out"] = list(record["held_out"].values())
    return content


def _component(part: State) -> State:
    base = part.get("base", {})
    if old := base.setdefault("hyperparameters", base.get("beliefs")):
        old |= old["noise"] | {"priors": [list(enumerate(map(_prior, x))) for x in old["priors"]]}
    return part | {"stages": [x | {"smoother": x} for x in part.get("stages", ())]}


def _prior(old: State) -> list[np.ndarray]:
    """Version 2 kept explosive filters, which only new rows use."""
    return [old["lags"], old["mean"], stationary(old["lags"], old["filters"]), old["precisions"]]


MIGRATIONS = (_version_1_to_2, _version_2_to_3)
