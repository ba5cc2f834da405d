"""Real time × series matrices, and the kinds of gap that are cut into them."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd

from bench.accuracy.cases import data_folder, load

# ImputeBench's matrices, and the steps taken from each.
IMPUTEBENCH = {
    "airq": 1000,
    "bafu": 5000,
    "chlorine": 1000,
    "climate": 5000,
    "drift": 1000,
    "electricity": 3000,
    "meteo": 9999,
    "temperature": 3000,
    "traffic": 3000,
}
DEVELOPMENT = (*IMPUTEBENCH, "ETTh2", "beijing_pm25", "guangzhou")
Mask = Callable[[tuple[int, ...], np.random.Generator], np.ndarray]


def dense(name: str) -> np.ndarray:
    data = load(name)
    array = np.full(data.shape, np.nan)
    array[*data.indices.T] = data.values
    return array


def ett(name: str) -> pd.DataFrame:
    return pd.read_csv(data_folder() / f"{name}.csv.gz", index_col=0, parse_dates=True)


@cache
def matrix(name: str, steps: int | None = None) -> np.ndarray:
    """`steps` is how many to take of ETT and ImputeBench, if not the usual number."""
    if name == "beijing_pm25":
        return dense("beijing_air")[:, 365:730, :, 0].reshape(12, -1).T
    if name == "guangzhou":
        speeds = dense("guangzhou_small").transpose(2, 0, 1).reshape(-1, 50)
        return speeds[:, ~np.isnan(speeds).all(axis=0)][:, :30]
    if name.startswith("ETT"):
        return ett(name).to_numpy()[: steps or 8000]
    return np.loadtxt(data_folder() / f"{name}.txt", max_rows=steps or IMPUTEBENCH[name])


def runs_of(steps: int, share: float, longest: int, rng: np.random.Generator) -> np.ndarray:
    """Runs of 1 to `longest` steps at random, until they cover the share."""
    hidden = np.zeros(steps, bool)
    while hidden.mean() < share:
        length = rng.integers(1, longest + 1)
        hidden[rng.integers(1, steps - length) :][:length] = True
    return hidden


def cells(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.random(shape) < 0.2


def runs(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.column_stack([runs_of(shape[0], 0.15, 48, rng) for _ in range(shape[1])])


def outages(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.broadcast_to(runs_of(shape[0], 0.1, 36, rng)[:, None], shape)


def ends(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Half the series start late or stop early, by up to a tenth of the record."""
    lengths = rng.integers(1, shape[0] // 10, shape[1]) * (rng.permutation(shape[1]) % 2)
    late = np.arange(shape[0])[:, None] < lengths
    return np.where(rng.random(shape[1]) < 0.5, late, late[::-1])


def empty(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A tenth of the series have no value, and as many have five."""
    hidden, count = np.zeros(shape, bool), -(-shape[1] // 10)
    chosen = rng.permutation(shape[1])[: 2 * count]
    hidden[:, chosen] = True
    hidden[rng.integers(shape[0], size=(5, count)), chosen[:count]] = False
    return hidden


MASKS: dict[str, Mask] = {mask.__name__: mask for mask in (cells, runs, outages, ends, empty)}


def station_outages(truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The record's own gaps moved on by one to six months, and 5% of hours at every station."""
    moved = [np.roll(np.isnan(truth), 730 * months, axis=0) for months in range(1, 7)]
    return np.any(moved, axis=0) | runs_of(len(truth), 0.05, 24, rng)[:, None]


def interpolated(given: np.ndarray) -> np.ndarray:
    """pandas' straight lines. A series with no value gets the mean of the others."""
    frame = pd.DataFrame(given).interpolate(limit_direction="both")
    return np.where(frame.isna(), frame.mean(axis=1).to_numpy()[:, None], frame)
