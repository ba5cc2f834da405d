"""Other tools' fills for a time × series matrix."""

import logging
import time
import warnings

import numpy as np
import torch
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer

_WINDOW, _STRIDE = 48, 8
_NEAREST_COLUMNS = 30


def iterative(given: np.ndarray) -> np.ndarray:
    """scikit-learn's defaults, except that a wide matrix regresses on its 30 nearest columns."""
    nearest = _NEAREST_COLUMNS if given.shape[1] > 2 * _NEAREST_COLUMNS else None
    imputer = IterativeImputer(n_nearest_features=nearest, keep_empty_features=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        return imputer.fit_transform(given)


def saits(given: np.ndarray, seconds: float) -> np.ndarray:
    """PyPOTS's SAITS, trained on windows of the whole matrix for at least this much processor
    time. It is small enough to get somewhere in that time, and each cell's windows are averaged."""
    from pypots.imputation import SAITS
    from pypots.utils.logging import logger

    logger.setLevel(logging.ERROR)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        centre, scale = (
            np.nan_to_num(np.nanmean(given, 0)),
            np.nan_to_num(np.nanstd(given, 0)) + 1e-6,
        )
    steps = np.unique([*range(0, len(given) - _WINDOW, _STRIDE), len(given) - _WINDOW])
    steps = steps[:, None] + np.arange(_WINDOW)
    windows = {"X": ((given - centre) / scale)[steps].astype(np.float32)}
    sizes = {"n_layers": 2, "d_model": 64, "n_heads": 4, "d_k": 16, "d_v": 16, "d_ffn": 128}
    model, start = (
        SAITS(_WINDOW, given.shape[1], **sizes, epochs=1, verbose=False),
        time.process_time(),
    )
    while time.process_time() - start < seconds:
        model.fit(windows)
    sums = np.zeros(given.shape)
    np.add.at(sums, steps, model.impute(windows))
    return centre + scale * sums / np.bincount(steps.ravel())[:, None]
