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
from fasttucker.completion.persistence.model_file import VERSION
from tests.completion.planted import holed, weather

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


def of_other_labels():
    """The remaining kinds of label, and of gap: runs, empty fibres, and blank rows at the end."""
    rng = np.random.default_rng(0)
    wave = 5 + np.sin(np.arange(60) / 4)[:, None] * [1, 2, 3] + rng.normal(0, 0.1, (60, 3))
    wave[10:22, 0] = wave[30:42, 1] = wave[44:50, 2] = wave[-2:] = np.nan
    cube = rng.uniform(1, 2, (5, 1, 1)) * rng.uniform(1, 2, (4, 1)) * np.arange(1, 9)
    cube[[0, 1, 3, 4], [1, 2, 0, 3]] = np.nan
    days = pd.date_range("2024-01-01", periods=60, name="day")
    wide = pd.DataFrame(wave * [1, 100, 0.01], days, ["a", "B", "c"])
    months = pd.DataFrame({"year": 2000 + np.arange(60) // 12, "month": 1 + np.arange(60) % 12})
    years = pd.DataFrame(wave[:20].T, pd.Index([3, 5, 11], name="id"), range(1990, 2010))
    small = {"rank": 3, "sweeps": 4}
    yield "positions", ft.Completer(**small).fit(wave)
    yield "fibres", ft.Completer(**small).fit(cube)
    yield "columns", ft.Completer(**small).fit(wide)
    yield "calendar", ft.Completer("interpolate").fit(months.assign(level=wave[:, 0]))
    yield "years", ft.Completer("cp", rank=2, epochs=3, correction=True, seed=1).fit(years)


def after_updates():
    """Every model after later times and a new site have arrived."""
    later = table().assign(time=lambda x: x.time + pd.Timedelta("12h"), level=lambda x: x.level * 2)
    for model in MODELS:
        yield f"{model}-updated", fitted(model).update(later).update(later.replace("007", "new"))


def of_other_components():
    """The components that need larger or other data, and what an update can leave in a model."""
    rng = np.random.default_rng(0)
    small = {"rank": 2, "sweeps": 2}
    steps = (rng.normal(size=(1201, 2)) * (rng.random((1201, 2)) < 0.2)).cumsum(axis=0)
    lagged = holed(pd.DataFrame(np.hstack([steps[1:], steps[:-1]]).astype(np.float32)))
    yield "learned", ft.Completer(**small).fit(lagged[:1176]).update(lagged[1176:].to_numpy())
    pairs = np.triu(rng.normal(0, 0.7, (9, 9)))
    trips = rng.poisson(np.exp(3 + pairs + pairs.T)[..., None] * (2 + np.sin(np.arange(24) / 4)))
    trips = np.where(np.triu(rng.random((9, 9)) < 0.5, 1)[..., None], np.nan, trips)
    yield "levels", ft.Completer(effort="fast", **small).fit(trips, time=2)
    clusters = rng.normal(size=(8, 6))[rng.integers(8, size=90)] + rng.normal(0, 0.05, (90, 6))
    yield "similar", ft.Completer(unordered=[0, 1], **small).fit(holed(pd.DataFrame(clusters)))
    hours = weather(days=12, stations=5)
    hours.iloc[250:, 0] += 40
    hours.iloc[100:140, 1] = 17.25
    hours = holed(hours)
    hours.iloc[-1, 2] = 4321.5
    completer = ft.Completer(**small).fit(hours[:240])
    yield "shifts", completer.update(hours[240:280]).update(hours[280:])
    kinds = weather(days=5, stations=3).assign(empty=np.nan)
    kinds["wind_dir"] = rng.normal(0, 40, 120).cumsum() % 360
    kinds["meter"] = kinds.a.cumsum()
    kinds["sky"] = np.where(kinds.a > 15, "clear", "cloudy")
    completer = ft.Completer("interpolate", kinds={"sky": "category"}, metric="mae")
    yield "kinds", completer.fit(holed(kinds[:96])).update(holed(kinds[96:]))


def description(completer):
    cells = np.argwhere(np.ones([len(axis) for axis in completer.axes]))[2::7]
    cells = cells[:: 1 + len(cells) // 250]
    asked = ft.Observations(cells, np.zeros(len(cells)), [len(axis) for axis in completer.axes])
    found = [completer.predict(asked), *completer.interval(asked), *completer.interval(asked, 0.5)]
    return {
        "answers": np.round(found, 7).tolist(),
        "labels": {axis.name: list(map(str, axis.labels)) for axis in completer.axes},
        "report": json.loads(json.dumps(completer.report)),
    }


if __name__ == "__main__":
    folder = FOLDER / f"version{VERSION}"
    folder.mkdir(exist_ok=True)
    plain = ((model, fitted(model)) for model in MODELS)
    for name, completer in [*plain, *of_other_labels(), *after_updates(), *of_other_components()]:
        if not (path := folder / f"{name}.safetensors").exists():
            completer.save(path)
    paths = sorted(folder.glob("*.safetensors"))
    expected = {path.stem: description(ft.Completer.load(path)) for path in paths}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
