"""Effects of single rows, and the fall-back for rows with no observation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from fasttucker.data.observations import Observations

# With this many entries a row, further passes of backfitting change little.
_PASSES = 4


def fill_empty_rows(table: np.ndarray, seen: np.ndarray, ordered: bool) -> None:
    """Interpolate unseen rows between their neighbours, or else give them the average row."""
    have = np.flatnonzero(seen)
    lack = np.flatnonzero(~seen)
    if not len(have) or not len(lack):
        return
    if not ordered:
        table[lack] = table[have].mean(axis=0)
        return
    place = np.interp(lack, have, np.arange(len(have)))
    share = (place % 1).reshape(-1, *[1] * (table.ndim - 1))
    before = have[np.floor(place).astype(int)]
    after = have[np.ceil(place).astype(int)]
    table[lack] = (1 - share) * table[before] + share * table[after]


@dataclass(frozen=True)
class RowEffects:
    """prediction = mean + Σ_m effects[m][i_m]. A mode that is left out has an empty array.

    A row's effect was shrunk as if it had `shrinkage[m]` more entries, all zero.
    """

    mean: float
    effects: tuple[np.ndarray, ...]
    shrinkage: tuple[float, ...]

    def predict(self, indices: np.ndarray) -> np.ndarray:
        total = np.full(len(indices), self.mean)
        for rows, effects in zip(indices.T, self.effects, strict=True):
            if len(effects):
                total += effects[rows]
        return total


def fit_row_effects(
    data: Observations, ordered: Collection[int] = (), without: Collection[int] = ()
) -> RowEffects:
    return backfit(data.indices.T, data.values, data.shape, ordered, without)


def backfit(
    columns: Sequence[np.ndarray] | np.ndarray,
    values: np.ndarray,
    shape: Sequence[int],
    ordered: Collection[int] = (),
    without: Collection[int] = (),
    passes: int = _PASSES,
) -> RowEffects:
    """Fit row effects, each mode's shrunk as far as its rows' means look like noise."""
    mean = float(values.mean(dtype=np.float64))
    residuals = values.astype(np.float64) - mean
    modes = sorted(set(range(len(shape))) - set(without), key=shape.__getitem__)
    rows = {mode: columns[mode].astype(np.intp) for mode in modes}
    counts = {mode: np.bincount(rows[mode], minlength=shape[mode]) for mode in modes}
    effects = [np.zeros(size if mode in modes else 0) for mode, size in enumerate(shape)]
    shrinkage = [0.0] * len(shape)
    for mode in modes * passes:
        sums: np.ndarray = np.bincount(rows[mode], residuals, shape[mode])
        seen = counts[mode] > 0
        old = effects[mode]
        within = (
            np.einsum("e,e", residuals, residuals) - (sums[seen] ** 2 / counts[mode][seen]).sum()
        )
        sums += old * counts[mode]
        shrinkage[mode] = _shrinkage(sums[seen], counts[mode][seen], within)
        effects[mode] = sums / (counts[mode] + shrinkage[mode] + ~seen)
        residuals -= (effects[mode] - old)[rows[mode]]
    for mode in set(ordered) & set(modes):
        fill_empty_rows(effects[mode], counts[mode] > 0, ordered=True)
    return RowEffects(mean, tuple(effects), tuple(shrinkage))


def cross_fit_sizes(
    columns: np.ndarray, logs: np.ndarray, shape: Sequence[int], turns: np.ndarray,
    without: Collection[int] = (),
) -> tuple[RowEffects, np.ndarray]:  # fmt: skip
    """An additive model of errors' log sizes, and each one's by a model that left its turn out."""

    def fit(part: np.ndarray) -> RowEffects:
        return backfit(columns[part].T, logs[part], shape, without=without, passes=3)

    fitted = logs.copy()
    for turn in np.unique(turns) if np.ptp(turns) else ():
        fitted[turns == turn] = fit(turns != turn).predict(columns[turns == turn])
    return fit(turns >= 0), fitted


def _shrinkage(sums: np.ndarray, counts: np.ndarray, within: float) -> float:
    """Empirical Bayes, with the variances of a one-way analysis of variance."""
    total = counts.sum()
    groups = len(counts)
    if total == groups or groups == 1:
        return 1.0
    noise = max(within, 0) / (total - groups)
    between = (sums**2 / counts).sum() - sums.sum() ** 2 / total
    signal = (between - (groups - 1) * noise) / (total - (counts**2).sum() / total)
    return float(min(noise / signal, 1e300)) if signal > 0 else 1e300
