"""Made-up tensors with known structure, and shorthands for fitting them."""

import numpy as np
import pandas as pd
from scipy import signal

import fasttucker as ft
from fasttucker.data.observations import Observations


def entries(array):
    return Observations(np.argwhere(np.ones(array.shape)), array.ravel(), array.shape)


def hide(data, observed, gaps="random", seed=42, **runs):
    return data.split(observed, 1 - observed, seed=seed, gaps=gaps, **runs)


def fitted(data, model="auto", **options):
    return ft.Completer(model, progress=False, **options).fit(data)


def rmse(predictor, test):
    return np.sqrt(np.mean((predictor.predict(test.indices) - test.values) ** 2))


def low_rank(shape, rank, noise=0.0, seed=0):
    """Unit deviation, before the noise."""
    rng = np.random.default_rng(seed)
    operands = [x for m, n in enumerate(shape) for x in (rng.normal(size=(n, rank)), [m, 9])]
    array = np.einsum(*operands, range(len(shape)))
    return array / array.std() + rng.normal(0, noise, shape)


def walks(shape, seed=0):
    """Independent random walks along the last mode, with unit steps."""
    return np.random.default_rng(seed).normal(size=shape).cumsum(axis=-1)


def seasonal(shape=(6, 5, 96), period=12, noise=0.2, seed=0):
    """Positive series of different sizes and phases that repeat along the last mode."""
    rng = np.random.default_rng(seed)
    phase = rng.uniform(0, 2, (shape[0], 1, 1))
    wave = 3 + np.sin(2 * np.pi * np.arange(shape[2]) / period + phase)
    sizes = rng.uniform(2, 3, (shape[0], 1, 1)) * rng.uniform(1, 2, (shape[1], 1))
    return sizes * wave + rng.normal(0, noise, shape)


def weather(days=30, stations=4, seed=0):
    """Hourly temperatures: a daily cycle, slow swings that the stations share, and noise of 0.3."""
    rng = np.random.default_rng(seed)
    hours = np.arange(24 * days)
    swings = signal.lfilter([0.7], [1, -0.97], rng.normal(size=len(hours) + 100))[100:]
    shared = 15 + 6 * np.sin(2 * np.pi * hours / 24) + swings
    values = (
        shared[:, None] + rng.normal(0, 0.5, stations) + rng.normal(0, 0.3, (len(hours), stations))
    )
    times = pd.date_range("2024-03-01", periods=len(hours), freq="h", name="time")
    return pd.DataFrame(values, times, [chr(ord("a") + at) for at in range(stations)])


def holed(frame, share=0.1, seed=1):
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < share)


def rms(errors):
    return float(np.sqrt(np.nanmean(np.square(np.asarray(errors, float)))))
