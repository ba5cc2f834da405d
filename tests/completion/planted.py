"""Made-up tensors with known structure, and shorthands for fitting them."""

import numpy as np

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
