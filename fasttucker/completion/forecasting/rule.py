"""A forecast from its features: a ridge regression for each group of series, and a perceptron for
what those miss. Stretches of the record are left out in turn, to choose and to judge both."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from fasttucker.training.perceptron import Perceptron

STRETCHES, BLOCKS = 10, 5
_RIDGES = (1e-6, 1e-4, 3e-3, 0.05, 1.0, 10.0, 100.0)
# Among few steps some fit always wins by luck, so each tenth of the ridge must earn 7 steps' error.
_CAUTION = 3
# How much each group leans on the regression that all share.
_POOLING = (3.0, 0.5, 0.05)
_LEVERAGE, _MIN_NETWORK_TRIALS = 3, 4000


class Cases(NamedTuple):
    """`features` are those of `Rows`, in units of the volatility. `context` is for the perceptron
    alone, and holds no level, which a trend would take beyond all that it has seen."""

    features: np.ndarray
    guesses: int
    context: np.ndarray
    groups: np.ndarray

    def spread(self, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features as seen from these forecasts, and their typical size."""
        around = self.features.copy()
        around[:, : self.guesses] -= changes[:, None].astype(np.float32)
        return around, np.sqrt(np.einsum("ef,ef->e", around, around) / around.shape[1]) + 0.3


@dataclass(frozen=True)
class Rule:
    """`standard` has the centre and scale of each input, and `gain` scales the networks' sum."""

    coefficients: np.ndarray
    networks: "tuple[Perceptron, ...]" = ()
    standard: tuple[np.ndarray, ...] = ()
    gain: float = 0.0

    def predict(self, cases: Cases) -> np.ndarray:
        changes = np.einsum("ef,ef->e", cases.features, self.coefficients[cases.groups])
        if not self.networks:
            return changes
        inputs, sizes = _inputs(cases, changes)
        inputs = (inputs - self.standard[0]) / self.standard[1]
        return changes + self.gain * sizes * sum(x.predict(inputs) for x in self.networks)


def fit_rule(
    cases: Cases, changes: np.ndarray, weights: np.ndarray, stretches: np.ndarray, steps: int,
    groups: int, median: bool,
) -> tuple[Rule, np.ndarray]:  # fmt: skip
    """The rule, and the errors of rules that had not seen each trial's stretch. The trials
    aim at so many different `steps`."""
    # A series that wakes from a long calm has huge features, and must not decide for all.
    sizes = np.sqrt(np.einsum("ef,ef->e", cases.features, cases.features))
    weights = weights / np.maximum(sizes / (_LEVERAGE * typical_size(sizes)), 1) ** 2
    ridge = _Ridge(cases, changes, stretches % BLOCKS, groups, _CAUTION / steps)
    errors = ridge.fit(weights, _RIDGES[2:3], _POOLING[1:2])[1]
    # The second pass discounts a few storms or, for the median, every large error.
    knee = (0.3 if median else 5) * typical_size(errors)
    coefficients, errors = ridge.fit(weights / np.maximum(np.abs(errors) / knee, 1))
    if len(errors) < _MIN_NETWORK_TRIALS or np.bincount(stretches % 2, minlength=2).min() == 0:
        return Rule(coefficients), errors

    from fasttucker.training.perceptron import fit_perceptron  # Its kernels would slow every start.

    inputs, sizes = _inputs(cases, changes - errors)
    standard = inputs[::5].mean(axis=0), np.maximum(inputs[::5].std(axis=0), 0.25)
    inputs = (inputs - standard[0]) / standard[1]
    unit, found, networks = typical_size(errors / sizes), np.zeros(len(errors)), []
    for half in range(2):
        own = stretches % 2 == half
        network = fit_perceptron(
            inputs[~own],
            (errors / sizes / unit)[~own].clip(-30, 30),
            weights=(weights * np.minimum(sizes / typical_size(sizes), 5))[~own],
            hidden=(32, 32),
            loss="huber",
            loss_scale=0.2 if median else 3.0,
            epochs=8,
            batch_size=256,
            lr=0.01,
            weight_decay=0.5,
            seed=half,
        )
        networks.append(network)
        found[own] = unit * sizes[own] * network.predict(inputs[own])
    share = _earned_share(errors, found, weights, stretches, 1 if median else 2)
    rule = Rule(coefficients, tuple(networks) if share else (), standard, share * unit / 2)
    return rule, errors - share * found


def typical_size(values: np.ndarray) -> float:
    """Their mean size, which a series that wakes from a long calm does not sway."""
    sizes = np.abs(values)
    return float(np.minimum(sizes, np.quantile(sizes, 0.99)).mean()) + 1e-9


def _inputs(cases: Cases, changes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    around, sizes = cases.spread(changes)
    around /= sizes[:, None]
    more = [np.log(sizes), np.arcsinh(changes / sizes).astype(np.float32), cases.context]
    return np.column_stack([np.arcsinh(around, out=around), *more]), sizes


def _earned_share(
    errors: np.ndarray, found: np.ndarray, weights: np.ndarray, stretches: np.ndarray, power: int
) -> float:
    """The best share of a correction, shrunk as far as its gain varies between the stretches."""
    shares = np.linspace(0, 1, 5)
    losses = [np.bincount(stretches, weights * np.abs(errors - x * found) ** power) for x in shares]
    best = int(np.sum(losses, axis=1).argmin())
    gains = losses[0] - losses[best]
    doubt = gains.var(ddof=1) / len(gains) / gains.mean() ** 2 if best else 1
    return float(shares[best] * max(1 - doubt, 0))


class _Ridge:
    """The trials sorted by group and block, so that each fit only sums a few Gram matrices."""

    def __init__(
        self, cases: Cases, changes: np.ndarray, blocks: np.ndarray, groups: int, caution: float
    ) -> None:
        self._caution = caution
        keys = (cases.groups * BLOCKS + blocks).astype(np.int16)
        self._order, self._groups = np.argsort(keys, kind="stable"), groups
        both = np.column_stack([cases.features[self._order], changes[self._order]])
        self._cuts = np.cumsum(np.bincount(keys, minlength=groups * BLOCKS))[:-1]
        self._parts = np.split(both, self._cuts)

    def fit(
        self, weights: np.ndarray, ridges: tuple[float, ...] = _RIDGES,
        pooling: tuple[float, ...] = _POOLING,
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """Each group's coefficients, and the errors of fits that left each block out."""
        width, count = self._parts[0].shape[1] - 1, self._groups
        roots = np.split(np.sqrt(weights[self._order])[:, None], self._cuts)
        scaled = (part * root for part, root in zip(self._parts, roots, strict=True))
        own = np.reshape([x.T @ x for x in scaled], (count, BLOCKS, width + 1, width + 1))
        # The last of these leaves nothing out.
        rest = own.sum(axis=1, keepdims=True) - np.pad(own, [(0, 0), (0, 1), (0, 0), (0, 0)])
        shared = rest.mean(axis=0, keepdims=True)

        def solve(grams: np.ndarray, ridge: float) -> tuple[float, float, np.ndarray]:
            normal, diagonal = grams[..., :width, :width].copy(), np.arange(width)
            normal[..., diagonal, diagonal] *= 1 + ridge
            normal[..., diagonal, diagonal] += 1e-12
            found = np.full((count, BLOCKS + 1, width + 1), -1.0)
            found[..., :width] = np.linalg.solve(normal, grams[..., :width, width:])[..., 0]
            left_out = found[:, :-1]
            return float(((own @ left_out[..., None])[..., 0] * left_out).sum()), ridge, found

        best = min(
            (solve(shared, ridge) for ridge in ridges), key=lambda x: x[0] / x[1] ** self._caution
        )
        pooled = (solve(rest + share * shared, best[1]) for share in pooling if count > 1)
        found, errors = min((best, *pooled), key=lambda x: x[0])[2], np.empty(len(weights))
        pairs = zip(self._parts, found[:, :-1].reshape(-1, width + 1), strict=True)
        errors[self._order] = -np.concatenate([part @ signed for part, signed in pairs])
        return found[:, -1, :width], errors
