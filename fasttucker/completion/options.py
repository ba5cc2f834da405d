"""Every setting of a `Completer`."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fasttucker.checks import check_choice, check_whole
from fasttucker.completion.persistence.codec import State

NETWORKS = ("kabin", "neutucf", "tucker", "cp", "tgl", "costco", "ncf", "neumf")
MODELS = ("auto", *NETWORKS, "bayes", "interpolate")
TRANSFORMS = ("auto", "none", "sqrt", "log", "log1p")
GAPS = ("auto", "random", "fibres", "blocks")
FIT_SETTINGS = (
    *("epochs", "batch_size", "lr", "patience", "l2", "loss", "loss_scale"),
    *("smoothness", "sparse", "checkpoint"),
)
METRICS = ("rmse", "mae")
KINDS = ("number", "angle", "cumulative", "category")
MAX_BAYES_RANK = 512
Pair = tuple[float | None, float | None]


class Budget(NamedTuple):
    """What an `effort` allows.

    Attributes:
        tuning_folds: At most, to tune the components on; `most_folds` to weigh and calibrate them.
        trial_sweeps: Of one Gibbs trial, which is repeated up to `settling` times.
        draws: Of stochastic EM, to estimate a cross-spectrum.
        chains: Pooled in the end, where the sampler is the best component.
        searches: Whether the sampler tries its own transforms and noise models, and smoothers are
            fitted closely.
        learned_rows: Held-out entries wanted for the learned predictor, or 0 for none.
    """

    tuning_folds: int
    most_folds: int
    trial_sweeps: int
    settling: int
    final_sweeps: int
    chains: int
    top_rank: int
    draws: int
    searches: bool
    learned_rows: int
    hidden: tuple[int, ...]
    epochs: int


EFFORTS = {
    "fast": Budget(1, 2, 20, 0, 32, 1, 32, 4, False, 0, (), 0),
    "normal": Budget(3, 8, 32, 6, 140, 3, 64, 5, True, 100_000, (64, 64), 4),
    "best": Budget(5, 24, 64, 10, 400, 5, 64, 12, True, 320_000, (128, 128), 4),
}


@dataclass(frozen=True)
class Options:
    """What to fit and how. None and "auto" leave a choice to the data, or to the model's paper.

    Attributes:
        model: one of `MODELS`.
        rank: one number, or one per mode for "kabin", "neutucf" and "tucker".
        transform: one of `TRANSFORMS`, applied to the values before fitting.
        device: where the papers' models train. "auto", "bayes" and "interpolate" use the CPU.
        metric: the error to minimise. "rmse" aims at the mean and "mae" at the median.
        effort: "fast", "normal" or "best".
        bounds: (low, high) for fills and intervals, None being no limit, or {variable: such a
            pair}. By default they are inferred, and no variable without a negative value gets one.
        kinds: {variable: one of `KINDS`}, or one of them for all. By default they are inferred.
        features: {mode: a row of numbers for each of its rows}, such as stations' coordinates.
        time: the modes that are time. By default it is the longest ordered axis.
        ordered: modes known to be ordered, such as time. Others are tested.
        unordered: modes known not to be.
        positions: {mode: each row's increasing position}, for an irregular ordered mode.
        variable_mode: the mode whose rows are different variables, each judged on its own scale.
        scale_slices: whether each variable is centred and scaled on its own.
        lags: {mode: lags of its autoregressive prior}, for "auto" and "bayes".
        sweeps: the Gibbs sweeps that the final prediction averages.
        correction: whether to smooth the residuals locally. On for "auto" and "interpolate".
        robust: whether to set outliers aside and follow level shifts. Off for the papers' models.
        gaps: the kind of gap to validate on.
        tune: whether a paper's model searches the settings that are not given.
        model_options: further arguments of the model's class, such as {"bias": False}.
        epochs: this and the rest go to `fasttucker.fit`, for the papers' models.
    """

    model: str = "auto"
    rank: int | Sequence[int] | None = None
    transform: str = "auto"
    seed: int = 0
    device: Any = None
    metric: str = "rmse"
    effort: str = "normal"
    bounds: Pair | Mapping[Any, Pair] | None = None
    kinds: str | Mapping[Any, str] | None = None
    features: Mapping[Any, Any] | None = None
    time: Sequence[int] = ()
    ordered: Sequence[int] = ()
    unordered: Sequence[int] = ()
    positions: Mapping[int, Any] = field(default_factory=dict)
    variable_mode: int | None = None
    scale_slices: bool | None = None
    lags: Mapping[int, Sequence[int]] | None = None
    sweeps: int | None = None
    correction: bool | None = None
    robust: bool | None = None
    gaps: str = "auto"
    tune: bool = False
    model_options: Mapping[str, Any] | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    patience: int | None = None
    l2: float | None = None
    loss: str | None = None
    loss_scale: float | None = None
    smoothness: Mapping[int, float] | None = None
    sparse: bool | None = None
    checkpoint: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        named = {"model": MODELS, "transform": TRANSFORMS, "gaps": GAPS, "metric": METRICS}
        for name, choices in (*named.items(), ("effort", EFFORTS)):
            check_choice(name, getattr(self, name), choices)
        for _, kind in _by_variable(self.kinds, 1):
            check_choice("a kind", kind, KINDS)
        unused: tuple[str, ...] = (*FIT_SETTINGS, "model_options")
        if self.model in NETWORKS:
            unused = ("lags", "sweeps")
        elif self.model == "interpolate":
            unused += ("lags", "sweeps", "rank")
        elif self.rank is not None:
            check_whole("rank", self.rank, 1, MAX_BAYES_RANK)
        if self.tune and self.model not in NETWORKS:
            raise ValueError(
                f"`tune` is for the papers' models; {self.model!r} always tunes itself"
            )
        if self.tune and self.checkpoint is not None:
            raise ValueError("`tune` runs many short fits, which cannot share a `checkpoint`")
        for name in unused:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} does not apply to the model {self.model!r}")
        check_whole("seed", self.seed, 0, 2**63 - 1)
        if self.sweeps is not None:
            check_whole("sweeps", self.sweeps, 1, 10**9)
        self.limits(1)

    @property
    def budget(self) -> Budget:
        return EFFORTS[self.effort]

    def kind_of(self, variable: int) -> str | None:
        return self.kinds.get(variable) if isinstance(self.kinds, Mapping) else self.kinds

    def limits(self, variables: int) -> list[tuple[Any, tuple[float, float]]]:
        """The variables that have bounds, and those bounds."""
        return [(row, _limits(pair)) for row, pair in _by_variable(self.bounds, variables)]

    @property
    def corrects(self) -> bool:
        return self.model in ("auto", "interpolate") if self.correction is None else self.correction

    @property
    def is_robust(self) -> bool:
        return self.model not in NETWORKS if self.robust is None else self.robust

    def state(self) -> State:
        """Under the keywords' names. Neither a device nor a private path is part of a model,
        and only a table of features can describe rows that come later."""
        tables = {key: x for key, x in (self.features or {}).items() if hasattr(x, "columns")}
        kept = replace(self, device=None, checkpoint=None, features=tables or None)
        return {name: _tagged(value) for name, value in vars(kept).items()}

    @classmethod
    def from_state(cls, state: State, device: Any) -> "Options":
        return cls(**{name: _untagged(value) for name, value in state.items()} | {"device": device})

    @property
    def known_ordered(self) -> set[int]:
        return {
            *self.ordered,
            *self.time,
            *self.positions,
            *(m for m, lags in (self.lags or {}).items() if lags),
        }

    def check_against(self, shape: Sequence[int]) -> None:
        """Refuse settings that do not fit a tensor of this shape."""
        check_device(self.device)
        named = {
            "ordered": self.ordered,
            "time": self.time,
            "features": self.features or (),
            "unordered": self.unordered,
            "positions": self.positions,
            "lags": self.lags or (),
            "variable_mode": () if self.variable_mode is None else (self.variable_mode,),
        }
        for name, modes in named.items():
            for mode in modes:
                check_whole(f"a mode in {name}", mode, 0, len(shape) - 1)
        if both := self.known_ordered & {*self.unordered, self.variable_mode}:
            raise ValueError(f"mode {min(both)} is given as ordered and also as not ordered")
        for mode, given in self.positions.items():
            places = np.asarray(given, np.float64)
            rising = places.ndim == 1 and np.isfinite(places).all() and (np.diff(places) > 0).all()
            if not rising or len(places) != shape[mode]:
                raise ValueError(f"positions of mode {mode} must be {shape[mode]} rising numbers")
        for mode, lags in (self.lags or {}).items():
            for lag in lags:
                check_whole(f"a lag of mode {mode}", lag, 1, shape[mode] - 1)


def _by_variable(setting: Any, variables: int) -> list[tuple[Any, Any]]:
    if isinstance(setting, Mapping):
        return list(setting.items())
    return [] if setting is None else [(row, setting) for row in range(variables)]


def _limits(pair: Any) -> tuple[float, float]:
    problem = ValueError(f"bounds must be (low, high) with low ≤ high, not {pair}")
    try:
        low, high = (
            float(end if x is None else x)
            for x, end in zip(pair, (-math.inf, math.inf), strict=True)
        )
    except (TypeError, ValueError):
        raise problem from None
    if not low <= high or low == math.inf or high == -math.inf:
        raise problem
    return low, high


def check_device(device: Any) -> None:
    if device is not None:
        import torch

        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ValueError(f"the device {str(device)!r} is not available: {error}") from None


def _tagged(value: Any) -> Any:
    """JSON has no tuples, and only text for keys."""
    if hasattr(value, "columns"):
        frame = value if isinstance(value, pd.DataFrame) else value.to_pandas()
        return {
            "type": "table",
            "json": frame.rename(columns=str).to_json(orient="table", double_precision=15),
        }
    if isinstance(value, Mapping):
        return {"type": "mapping", "items": [[key, _tagged(x)] for key, x in value.items()]}
    if isinstance(value, tuple):
        return {"type": "tuple", "items": [_tagged(item) for item in value]}
    if isinstance(value, np.ndarray | np.generic | str) or not hasattr(value, "__iter__"):
        return None if callable(value) else value
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _untagged(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value["type"] == "table":
        return pd.read_json(io.StringIO(value["json"]), orient="table")
    if value["type"] == "tuple":
        return tuple(map(_untagged, value["items"]))
    return {key: _untagged(item) for key, item in value["items"]}
