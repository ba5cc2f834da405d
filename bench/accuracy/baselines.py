"""What practitioners use today, written without the package's own models."""

import math

import numpy as np
import pandas as pd
import tensorly
from tensorly.decomposition import parafac

from bench.accuracy.cases import Layout
from fasttucker.data.observations import Observations

CP_RANK = 10
MAX_DENSE_CELLS = 10**8
# Masked CP stops after 200 iterations, or when cells × iterations reaches this.
MAX_CELL_UPDATES = 4 * 10**8


def added_means(train: Observations, queries: np.ndarray) -> np.ndarray:
    """The global mean plus, mode after mode, each row's mean residual."""
    residuals = train.values - train.values.mean(dtype=float)
    predicted = np.full(len(queries), train.values.mean(dtype=float))
    for rows, asked, size in zip(train.indices.T, queries.T, train.shape, strict=True):
        means = np.bincount(rows, residuals, size) / np.bincount(rows, minlength=size).clip(1)
        residuals -= means[rows]
        predicted += means[asked]
    return predicted


def along_time(train: Observations, queries: np.ndarray, time: tuple[int, ...]) -> np.ndarray:
    """Linear interpolation within each series, and NaN for a series with no entry."""
    others = [mode for mode in range(train.order) if mode not in time]

    def frame(indices: np.ndarray) -> pd.DataFrame:
        series, step = (
            np.ravel_multi_index(indices[:, modes].T, [train.shape[mode] for mode in modes])
            for modes in (others, list(time))
        )
        return pd.DataFrame({"series": series, "step": step})

    known = frame(train.indices).assign(value=train.values).sort_values("step")
    asked = frame(queries)
    steps, values, asked_steps = (x.to_numpy() for x in (known.step, known.value, asked.step))
    series = known.groupby("series").indices
    predicted = np.full(len(queries), np.nan)
    for name, wanted in asked.groupby("series").indices.items():
        if (have := series.get(name)) is not None:
            predicted[wanted] = np.interp(asked_steps[wanted], steps[have], values[have])
    return predicted


def masked_cp(train: Observations) -> np.ndarray:
    """TensorLy's dense reconstruction, started from CP on the tensor filled with added means."""
    cells = math.prod(train.shape)
    grid = np.indices(train.shape, np.int16).reshape(train.order, -1).T
    dense = added_means(train, grid).reshape(train.shape)
    mask = np.zeros(train.shape)
    dense[tuple(train.indices.T)], mask[tuple(train.indices.T)] = train.values, 1
    iterations = min(200, MAX_CELL_UPDATES // cells)
    settings = {"rank": CP_RANK, "l2_reg": 1e-6, "tol": 0}
    start = parafac(dense, init="random", random_state=0, n_iter_max=5, **settings)
    fitted = parafac(dense, init=start, mask=mask, n_iter_max=iterations, **settings)
    return tensorly.cp_to_tensor(fitted)


def predictions(train: Observations, queries: np.ndarray, layout: Layout) -> dict[str, np.ndarray]:
    """Every baseline that applies to the tensor."""
    found = {"means": added_means(train, queries)}
    if layout.time:
        linear = along_time(train, queries, layout.time)
        found["linear"] = np.where(np.isnan(linear), found["means"], linear)
    if math.prod(train.shape) <= MAX_DENSE_CELLS:
        dense = masked_cp(train)
        found["tensorly"] = dense[tuple(queries.T)]
        if layout.time:
            residuals = train.with_values(train.values - dense[tuple(train.indices.T)])
            local = np.nan_to_num(along_time(residuals, queries, layout.time))
            found["tensorly+linear"] = found["tensorly"] + local
    return found
