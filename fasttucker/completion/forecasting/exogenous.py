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
    is_bend = np.arange(features.shape[1]) >= 2 * inputs.shape[1]

    lag = (*periods, 1)[0]
    changes = [
        np.array_split(x[lag:count] - x[: count - lag], _BLOCKS) for x in (features, targets)
    ]
    # The last of each leaves no block out.
    grams, products = (
        np.array(
            [*(x.T @ y for x, y in zip(changes[0], own, strict=True)), 0 * changes[0][0].T @ own[0]]
        )
        for own in changes
    )
    best = np.zeros(products.shape)
    least = np.zeros(targets.shape[1])
    for ridge in count * np.geomspace(1e-4, 1, 5):
        for caution in (1, 1000):  # The second all but leaves the bends out.
            penalties = np.diag(ridge * np.where(is_bend, caution, 1))
            found = np.linalg.solve(
                grams.sum(axis=0) - grams + penalties, products.sum(axis=0) - products
            )
            losses = (found * (grams @ found - 2 * products)).sum(axis=(0, 1))
            best = np.where(losses < least, found, best)
            least = np.minimum(losses, least)
    blocks = np.minimum(np.arange(len(inputs)) * _BLOCKS // count, _BLOCKS)
    features -= features[:count].mean(axis=0)
    return np.vstack([features[blocks == x] @ own for x, own in enumerate(best)]).astype(np.float32)
