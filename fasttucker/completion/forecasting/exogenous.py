"""What columns known ahead explain of the others, by regression with time-series errors."""

import numpy as np
import pandas as pd

_RANDOM_FEATURES = 300
_BLOCKS = 5


def explained(targets: np.ndarray, given: np.ndarray, periods: tuple[int, ...]) -> np.ndarray:
    """(steps of `given`, targets), where the standardised targets cover the first of those steps.

    A ridge regression on random features lets the effects bend, and vary with the time of day. It
    is fitted to changes over one cycle, so that shared trends are not taken for effects. Each
    target's step gets the fit that left its block out, so that a backtest on the rest is honest.
    """
    inputs, targets = (
        pd.DataFrame(x).interpolate(limit_direction="both").fillna(0).to_numpy(np.float64)
        for x in (given, targets)
    )
    rng = np.random.default_rng(0)
    count = len(targets)
    if inputs.shape[1] > 64:
        inputs = inputs @ np.linalg.svd(inputs[:count], full_matrices=False)[2][:64].T
    angles = 2 * np.pi * np.arange(len(inputs))[:, None] / np.array(periods[:1])
    smooth = pd.DataFrame(inputs).ewm(halflife=4).mean()
    seen = np.hstack([inputs / np.sqrt(inputs.shape[1] / 2), np.sin(angles), np.cos(angles)])
    bends = seen @ rng.standard_normal((seen.shape[1], _RANDOM_FEATURES))
    bends = np.maximum(bends + 1.5 * rng.standard_normal(_RANDOM_FEATURES), 0)
    features = np.hstack([inputs, smooth, bends / np.sqrt(_RANDOM_FEATURES)])

    lag = (*periods, 1)[0]
    width = features.shape[1]
    both = np.hstack([features[:count], targets])
    changes = both[lag:] - both[:-lag]
    for _ in range(2):
        # The last block is empty, so that its fit leaves nothing out.
        sums = np.array([x[:, :width].T @ x for x in (*np.array_split(changes, _BLOCKS), both[:0])])
        grams, products = np.split(sums, [width], axis=2)
        normal, right = np.split(sums.sum(axis=0) - sums, [width], axis=2)
        ridges = (1e-4, 1e-3, 0.01, 0.1, 1, 1e9)
        found = np.array(
            [np.linalg.solve(normal + count * x * np.eye(width), right) for x in ridges]
        )
        losses = (found * (grams @ found - 2 * products)).sum(axis=(1, 2))
        best = np.choose(losses.argmin(axis=0), found)
        # The second pass discounts a spell of faulty readings.
        errors = np.abs(changes[:, width:] - changes[:, :width] @ best[-1]).mean(axis=1)
        changes /= np.maximum(errors / (3 * errors.mean() + 1e-9), 1)[:, None] ** 2
    blocks = np.minimum(np.arange(len(inputs)) * _BLOCKS // count, _BLOCKS)
    features -= features[:count].mean(axis=0)
    return np.vstack([features[blocks == x] @ own for x, own in enumerate(best)]).astype(np.float32)
