"""Predictive intervals for any model, by normalised conformal prediction.

A small additive model predicts the size of the error. Held-out errors, divided by that size, then
give the quantiles, separately for short and long gaps and for bands of the prediction.
"""

import math
from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.effects import RowEffects, backfit
from fasttucker.completion.analysis.series import Axis, SeriesIndex
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.state import State
from fasttucker.data.observations import Observations

_BANDS, _MIN_BAND_ENTRIES = 10, 70
_CROSS_FITS = 5
_KEPT_SCORES = 2000


def surroundings(known: SeriesIndex | None, axis: Axis, queries: np.ndarray) -> list[np.ndarray]:
    """How far each query is from an entry of its series, and how much its two neighbours differ."""
    if known is None or not axis:
        return []
    series = known.along(axis)
    around = series.neighbours(queries)
    left, right = (known.data.values[series.order[side]] for side in (around.before, around.after))
    swing = np.where(np.isinf(around.since + around.until), np.inf, np.abs(right - left))
    return [around.distance, swing]


@dataclass(frozen=True)
class Calibration:
    """`scores[long × bands + band]` are the sorted ratios of held-out errors to their sizes."""

    variables: Variables
    unit: np.ndarray
    row_counts: tuple[np.ndarray, ...]
    edges: tuple[np.ndarray, ...]
    log_size: RowEffects
    band_edges: np.ndarray
    scores: tuple[np.ndarray, ...]

    def state(self) -> State:
        return {
            "variables": self.variables.state(),
            "unit": self.unit,
            "row_counts": self.row_counts,
            "edges": self.edges,
            "log_size": self.log_size.state(),
            "band_edges": self.band_edges,
            "scores": self.scores,
        }

    @classmethod
    def from_state(cls, state: State) -> "Calibration":
        return cls(
            Variables.from_state(state["variables"]),
            state["unit"],
            tuple(state["row_counts"]),
            tuple(state["edges"]),
            RowEffects.from_state(state["log_size"]),
            state["band_edges"],
            tuple(state["scores"]),
        )

    def half_width(
        self,
        queries: np.ndarray,
        predicted: np.ndarray,
        kinds: np.ndarray,
        local: list[np.ndarray],
        level: float,
    ) -> np.ndarray:
        unit = self.variables.spread(self.unit, queries)
        clues = _clues(queries, predicted, local, unit, self.row_counts)
        sizes = unit * np.exp(self.log_size.predict(_columns(queries, kinds, clues, self.edges)))
        # Rank ⌈(n + 1) level⌉ covers a new error with at least that probability.
        ranks = [min(math.ceil((len(scores) + 1) * level), len(scores)) for scores in self.scores]
        quantiles = np.array([s[rank - 1] for s, rank in zip(self.scores, ranks, strict=True)])
        bands = np.searchsorted(self.band_edges, predicted)
        return sizes * quantiles.reshape(2, -1)[kinds, bands]


def _clues(
    queries: np.ndarray,
    predicted: np.ndarray,
    local: list[np.ndarray],
    unit: np.ndarray,
    row_counts: tuple[np.ndarray, ...],
) -> list[np.ndarray]:
    thinnest = np.min([counts[rows] for counts, rows in zip(row_counts, queries.T, strict=True)], 0)
    return [predicted / unit, thinnest, *local[:1], *(swing / unit for swing in local[1:])]


def _columns(
    queries: np.ndarray, kinds: np.ndarray, clues: list[np.ndarray], edges: tuple[np.ndarray, ...]
) -> np.ndarray:
    bins = [np.searchsorted(cuts, clue) for cuts, clue in zip(edges, clues, strict=True)]
    return np.column_stack([queries, kinds, *bins])


def _edges(values: np.ndarray, bands: int) -> np.ndarray:
    finite = values[np.isfinite(values)]
    levels = np.linspace(0, 1, bands + 1)[1:-1]
    cuts = np.quantile(finite, levels) if len(finite) else []
    return np.unique(np.append(cuts, np.finfo(float).max))


def calibrate(
    data: Observations,
    truth: Observations,
    predicted: np.ndarray,
    plainest: np.ndarray,
    kinds: np.ndarray,
    local: list[np.ndarray],
    variables: Variables,
    fallback_unit: np.ndarray,
    runs: np.ndarray,
) -> Calibration:
    """Learn error sizes and quantiles from held-out `truth`, for a model of all of `data`.

    If too few entries lie in long gaps, those get the errors of the `plainest` predictions.
    """
    errors = np.abs(predicted - truth.values)
    # A variable's typical error, with one entry's worth of the others' relative to their spread.
    relative = np.mean(errors / variables.spread(fallback_unit, truth.indices))
    counts = variables.counts(truth.indices)
    sums = variables.means(truth.indices, errors) * counts + relative * fallback_unit
    units = np.maximum(sums / (counts + 1), 1e-16 * fallback_unit)
    unit = variables.spread(units, truth.indices)
    row_counts = tuple(
        np.bincount(rows, minlength=size).clip(max=255).astype(np.uint8)
        for rows, size in zip(data.indices.T, data.shape, strict=True)
    )
    # A held-out entry is itself one of its rows' entries.
    clues = _clues(truth.indices, predicted, local, unit, tuple(c - (c < 255) for c in row_counts))
    bands = int(np.clip(len(errors) // _MIN_BAND_ENTRIES, 1, _BANDS))
    edges = tuple(_edges(clue, bands) for clue in clues)
    columns = _columns(truth.indices, kinds, clues, edges)
    shape = [*data.shape, 2, *(len(cuts) + 1 for cuts in edges)]
    logs = np.log(errors / unit + 0.1)
    # Each error is scored by a size model that saw neither it nor the rest of its run.
    turn, fitted = (
        np.random.default_rng(0).permutation(runs.max() + 1)[runs] % _CROSS_FITS,
        logs.copy(),
    )
    for part in np.unique(turn) if runs.max() else ():
        model = backfit(columns[turn != part].T, logs[turn != part], shape)
        fitted[turn == part] = model.predict(columns[turn == part])
    ratios, band_edges = errors / unit / np.exp(fitted), _edges(predicted, bands)[:-1]
    band = np.searchsorted(band_edges, predicted)
    plain = np.abs(plainest - truth.values) / unit / np.exp(fitted)
    scores = tuple(
        _kept_scores(ratios[own & (band == number)], ratios[own], last_resort)
        for own, last_resort in ((kinds == 0, ratios), (kinds == 1, plain))
        for number in range(len(band_edges) + 1)
    )
    log_size = backfit(columns.T, logs, shape)
    return Calibration(variables, units, row_counts, edges, log_size, band_edges, scores)


def _kept_scores(*groups: np.ndarray) -> np.ndarray:
    """The first group that has enough ratios, or else the last, thinned evenly."""
    group = next((x for x in groups if len(x) >= _MIN_BAND_ENTRIES // 2), groups[-1])
    places = np.linspace(0, len(group) - 1, min(len(group), _KEPT_SCORES))
    return np.sort(group)[np.rint(places).astype(int)]
