"""From each version of the model file to the next. A step sees plain data and builds no part."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fasttucker.completion.state import State


def _version_1_to_2(content: State, arrays: dict[str, np.ndarray]) -> State:
    """Version 1 tagged every object with a `type`, and kept weights in its members' order."""
    model = {key: _untagged(part) for key, part in content["pipeline"].items()}
    ensemble, history, known = model["ensemble"], model["history"], model["ensemble"]["known"]
    weights, names = ensemble["weights"], [member["name"] for member in ensemble["members"]]
    components = [
        {"name": member["name"], "weights": weights[..., at], "state": _member(member)}
        for at, member in enumerate(ensemble["members"])
    ]
    if known is not None and weights[..., -1].any():
        lines = {"axis": ensemble["axis"]}
        components.append({"name": "linear", "weights": weights[..., -1], "state": lines})
    predictor = {
        "shape": model["shape"],
        "blend": {
            "components": components,
            "variables": ensemble["variables"],
            "stand_in": "local" if "local" in names else names[0],
        },
        "bounds": {"low": ensemble["low"], "high": ensemble["high"]},
        "entries": known and known["data"] | {"positions": list(known["positions"].items())},
        "gaps": ensemble["pattern"],
        "axis": ensemble["axis"],
        "intervals": model["calibration"],
        "history": {
            "train": history["train_loss"],
            "valid": history["valid_loss"],
            "best": history["best_epoch"],
        },
        "held_out": dict(zip(("actual", "predicted"), model["held_out"], strict=True)),
        "report": model["report"],
    }
    return {
        "predictor": predictor,
        "axes": [x | {"labels": arrays[f"labels.{m}"]} for m, x in enumerate(content["axes"])],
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


def _member(member: State) -> State:
    stages = [
        {"gains": stage["gains"], "smoother": "across" if "mode" in stage["smoother"] else "along"}
        | stage["smoother"]
        for stage in member["stages"]
    ]
    return member | {"stages": stages}


MIGRATIONS: tuple[Callable[[State, dict[str, np.ndarray]], State], ...] = (_version_1_to_2,)
