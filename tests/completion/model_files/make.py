"""Write a model file for each model, and what it predicts, for the current format version.

Run `python -m tests.completion.model_files.make` once for each new version, and never again for
that version: the files stand for those that users have saved.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import fasttucker as ft
from fasttucker.completion.options import MODELS, NETWORKS
from fasttucker.completion.saving import VERSION

FOLDER = Path(__file__).parent


def table():
    """Text, number and date labels, with a fifth of the values missing."""
    hours = pd.date_range("2024-01-01", periods=12, freq="h", tz="Europe/Paris")
    labels = [["007", "=1+1", "Zürich"], [0.5, 2.0], hours]
    frame = pd.MultiIndex.from_product(labels, names=["site", "depth", "time"]).to_frame(False)
    level = np.outer([1, 2, 3, 2, 3, 4], 2 + np.sin(np.arange(12) / 2)).ravel()
    return frame.assign(level=np.where(frame.index % 5 == 2, np.nan, level))


def fitted(model):
    options = {"epochs": 3} if model in NETWORKS else {"sweeps": 4}
    options = {} if model == "interpolate" else {"rank": 3, **options}
    return ft.Completer(model, **options).fit(table(), modes="site,depth,time", value="level")


def answers(completer):
    asked = table()[2::15]
    return np.array([completer.predict(asked), *completer.interval(asked)]).tolist()


if __name__ == "__main__":
    folder = FOLDER / f"version{VERSION}"
    folder.mkdir(exist_ok=True)
    expected = {}
    for model in MODELS:
        completer = fitted(model)
        completer.save(folder / f"{model}.safetensors")
        expected[model] = answers(completer)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
