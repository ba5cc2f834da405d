"""A small multilayer perceptron for rows of features. It runs on the CPU, without torch."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasttucker.checks import check_choice, check_level, check_whole
from fasttucker.kernels.cpu.networks.feature_rows import RowNetwork

LOSSES = ("mse", "mae", "huber", "quantile")
_WARM_UP = 0.15  # The share of the steps over which the learning rate rises.


@dataclass(frozen=True, eq=False)
class Perceptron:
    """SiLU layers and one linear output. `tables` holds each layer's weights and then its bias."""

    tables: tuple[np.ndarray, ...]

    def __post_init__(self) -> None:
        shapes = [np.shape(table) for table in self.tables]
        fits = len(shapes) >= 2 and len(shapes[0]) == 2 and shapes[-1] == (1,)
        widths = [shapes[0][1], *map(math.prod, shapes[1::2])] if fits else [0]
        if min(widths) < 1 or shapes != _shapes(widths):
            raise ValueError(f"a perceptron's layers do not fit together: {shapes}")
        if not all(table.dtype == np.float32 and _is_finite(table) for table in self.tables):
            raise ValueError("a perceptron's weights must be finite float32 numbers")

    @property
    def inputs(self) -> int:
        return int(self.tables[0].shape[1])

    def predict(self, features: Any) -> np.ndarray:
        """One float32 number for each row of the (n, inputs) features."""
        return RowNetwork(self.tables).predict(_as_features(features, self.inputs))

    def state(self) -> dict[str, np.ndarray]:
        return dict(zip(_names(len(self.tables)), self.tables, strict=True))

    @classmethod
    def from_state(cls, state: Mapping[str, np.ndarray]) -> "Perceptron":
        names = _names(len(state))
        if set(names) != set(state):
            raise ValueError(f"a perceptron's state holds {names}, not {sorted(state)}")
        return cls(tuple(np.asarray(state[name]) for name in names))


def fit_perceptron(
    features: Any,
    targets: Any,
    *,
    weights: Any = None,
    hidden: Sequence[int] = (128, 128),
    loss: str = "mse",
    loss_scale: float = 1.0,
    epochs: int = 12,
    batch_size: int = 512,
    lr: float = 3e-3,
    weight_decay: float = 0.01,
    seed: int = 0,
    start: Perceptron | None = None,
) -> Perceptron:
    """Minimise the weighted mean loss by AdamW, with a learning rate that peaks once, at `lr`.

    Features and targets should be of about unit size. `loss_scale` is Huber's delta or the
    quantile's level. A new perceptron predicts 0; `start` replaces it and `hidden`, and is not
    changed. The result has the same bits at any thread count.
    """
    check_choice("loss", loss, LOSSES)
    check_level("a quantile's loss_scale", loss_scale if loss == "quantile" else None)
    if not (0 < lr < math.inf and 0 < loss_scale < math.inf and 0 <= weight_decay < math.inf):
        raise ValueError("lr and loss_scale must be positive, and weight_decay non-negative")
    data = _checked_rows(_as_features(features, start.inputs if start else None), targets, weights)
    count, inputs = data[0].shape
    rng = np.random.default_rng(seed)
    network = RowNetwork(start.tables if start else _initial_tables(inputs, hidden, rng))
    batch_size = min(check_whole("batch_size", batch_size, 1), count)
    steps = -(-count // batch_size)
    rates = _one_cycle(lr, check_whole("epochs", epochs, 0) * steps).reshape(-1, steps)
    turns = ((rng.permutation(count), epoch_rates) for epoch_rates in rates)
    network.train(data, turns, batch_size, (loss, loss_scale), weight_decay)
    if not all(map(_is_finite, network.tables)):
        raise FloatingPointError("the perceptron diverged; lower lr, or scale its data")
    return Perceptron(tuple(table.copy() for table in network.tables))


def _names(tables: int) -> list[str]:
    return [f"{('weight', 'bias')[number % 2]}.{number // 2}" for number in range(tables)]


def _shapes(widths: Sequence[int]) -> list[tuple[int, ...]]:
    return [size for low, high in itertools.pairwise(widths) for size in ((high, low), (high,))]


def _is_finite(array: np.ndarray) -> bool:
    return bool(-np.inf < array.min() and array.max() < np.inf)  # With no array of flags.


def _as_features(features: Any, inputs: int | None) -> np.ndarray:
    rows = np.ascontiguousarray(features, np.float32)
    if rows.ndim != 2 or not rows.shape[1] or inputs not in (None, rows.shape[1]):
        raise ValueError(f"features must have shape (n, {inputs or 'd'}), not {rows.shape}")
    return rows


def _checked_rows(
    features: np.ndarray, targets: Any, weights: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    if not len(features):
        raise ValueError("there are no rows to train on")
    targets = np.ascontiguousarray(targets, np.float32)
    for name, column in (
        ("targets", targets),
        ("weights", targets if weights is None else weights),
    ):
        if np.shape(column) != (len(features),):
            raise ValueError(f"{name} must have shape ({len(features)},), not {np.shape(column)}")
    if not (_is_finite(features) and _is_finite(targets)):
        raise ValueError("features and targets must be finite")
    if weights is not None:
        weights = np.asarray(weights, np.float64)
        if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
            raise ValueError("weights must be finite, non-negative and not all zero")
        weights = (weights / weights.mean()).astype(np.float32)
    return features, targets, weights


def _initial_tables(
    inputs: int, hidden: Sequence[int], rng: np.random.Generator
) -> list[np.ndarray]:
    widths = [inputs, *(check_whole("a hidden width", width, 1) for width in hidden), 1]
    tables = [np.zeros(shape, np.float32) for shape in _shapes(widths)]
    for matrix in tables[:-2:2]:
        matrix[:] = rng.uniform(-1, 1, matrix.shape) * math.sqrt(3 / matrix.shape[1])
    return tables


def _one_cycle(peak: float, steps: int) -> np.ndarray:
    """A linear rise, and then half a cosine down to zero."""
    done = (np.arange(steps) + 0.5) / max(steps, 1)
    falling = 0.5 + 0.5 * np.cos(np.pi * (done - _WARM_UP) / (1 - _WARM_UP))
    return (peak * np.where(done < _WARM_UP, done / _WARM_UP, falling)).astype(np.float32)
