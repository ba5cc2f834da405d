"""Searching a paper's model's settings, on the held-out entries alone.

Each setting has a ladder of values. From a start that suits most data, the search climbs one ladder
at a time for as long as the held-out error falls, and goes round again until nothing helps. Spare
threads run ahead on the trials that it may want next, which changes no result.
"""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.network import TorchModel, for_training, paper_transform
from fasttucker.completion.components.protocol import Search
from fasttucker.completion.options import Options
from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.runtime.jobs import map_jobs
from fasttucker.kernels.cpu.runtime.threads import thread_count
from fasttucker.metrics import mae, rmse
from fasttucker.training.history import History
from fasttucker.training.loop import Diverged
from fasttucker.training.progress import reporter

_LADDERS: dict[str, tuple[Any, ...]] = {
    "transform": ("none", "sqrt", "log1p"),
    # Penalties are in units of variance / entries, where they act as the same prior on any data.
    "l2": (0.0, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 3000.0, 10_000.0),
    "rank": (2, 3, 5, 8, 12, 16, 24, 32, 48, 64),
    "neighbors": (1, 2, 5, 10, 20),
    "lr": (0.003, 0.01, 0.03, 0.1),
    "length": (1, 3, 9),
}
_START = {"transform": "sqrt", "lr": 0.01, "l2": 3.0, "rank": 12, "neighbors": 10, "length": 1}
_START_SMOOTHNESS = 30.0
_LEAST_STEPS = 3000
_LEAST_EPOCHS = 20  # Of a trial of length 1.
_LARGEST_CORE = 32**3
# A trial's stages: the share of its learning rate and of its epochs, and by how much its loss may
# then exceed the best trial's at that stage.
_STAGES = ((1.0, 0.25, 0.5), (1.0, 0.3, 0.25), (0.3, 0.3, 0.06), (0.1, 0.15, math.inf))
_LEAST_GAIN = 0.002
_NEAR_TIE = 0.02
_MOST_TRIALS = 48
_MOST_HELD = 2**23  # Entries and factor elements, over the trials that run side by side.

Setting = dict[Any, Any]  # By name, and a smoothness by its mode.


@dataclass(frozen=True)
class Trial:
    """After some stages, each with one of `losses` and `best_epochs`. The rest is from the best."""

    options: Options
    transform: Transform
    network: TorchModel
    history: History = field(default_factory=History)
    losses: tuple[float, ...] = ()
    best_epochs: tuple[int, ...] = ()
    errors: tuple[float | None, ...] = (None, None)

    def refitted(self, data: Observations, ordered: Sequence[int]) -> TorchModel:
        """The last two stages again, for as long as they helped, with the held-out entries too."""
        network = copy.deepcopy(self.network)
        train = for_training(self.transform, data, network)
        for stage in range(len(_STAGES))[-2:]:
            options = replace(_in_stage(self.options, stage), epochs=self.best_epochs[stage])
            network.train(train, None, options, False)
        network.fill_untrained_rows(train, ordered)
        return network


def _in_stage(options: Options, stage: int) -> Options:
    rate, share, _ = _STAGES[stage]
    epochs = math.ceil(share * (options.epochs or 1))
    lr = rate * (options.lr or 0)
    seed = (options.seed + stage) % 2**63
    return replace(options, lr=lr, epochs=epochs, patience=options.patience or epochs, seed=seed)


class Tuning:
    """`run` gives the best trial, and leaves a row for each in `table`."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._options = search.options
        known, self._valid = search.validation.folds[0][:2]
        self._train = known.data
        self._structure = search.validation.structure
        self._ladders = self._open_ladders()
        self._best_setting = {
            name: x if (x := _START.get(name, _START_SMOOTHNESS)) in ladder else ladder[-1]
            for name, ladder in self._ladders.items()
        }
        self._runs: dict[tuple[Any, ...], tuple[Iterator[Trial], list[Trial]]] = {}
        self._best: Trial | None = None
        self._loss = math.inf
        self._tried: dict[tuple[Any, ...], float] = {}
        self.table: list[dict[str, Any]] = []

    def _open_ladders(self) -> dict[Any, Sequence[Any]]:
        """What the user has set is not searched."""
        options = self._options
        is_open: dict[Any, bool] = {
            "transform": options.transform == "auto" and self._search.data.values.min() >= 0,
            **dict.fromkeys(
                self._structure.ordered, options.smoothness is None and not options.sparse
            ),
            "l2": options.l2 is None,
            "rank": options.rank is None,
            "neighbors": options.model == "tgl"
            and "neighbors" not in (options.model_options or {}),
            "lr": options.lr is None,
            "length": options.epochs is None,
        }
        ranks = [x for x in _LADDERS["rank"] if np.prod(self._ranks(x)) <= _LARGEST_CORE]
        ladders: dict[Any, Sequence[Any]] = {**_LADDERS, "rank": ranks}
        return {name: ladders.get(name, ladders["l2"]) for name in filter(is_open.get, is_open)}

    def _ranks(self, rank: int) -> Any:
        """A Tucker mode has no use for more columns than rows."""
        if self._options.model not in ("kabin", "neutucf", "tucker"):
            return rank
        return [min(rank, rows) for rows in self._train.shape]

    def run(self) -> Trial:
        with reporter(self._search.progress, _MOST_TRIALS) as self._report:
            try:
                self._shortfall(self._best_setting, next(iter(self._ladders), "length"))
                # Longer trials cost the most, so they wait until all else has settled.
                while any([self._climb(name) for name in self._ladders if name != "length"]):
                    pass
                if "length" in self._ladders:
                    self._climb("length")
            except KeyboardInterrupt:
                if self._best is None:
                    raise
                self._search.choices["interrupted"] = True
        if self._best is None:
            raise ValueError("every trial diverged or collapsed to one value; lower `lr` or `l2`")
        return self._best

    def _climb(self, name: Any) -> bool:
        """Goes on past a near tie, which may be a plateau or noise."""
        ladder = self._ladders[name]
        start = self._best_setting
        place = ladder.index(start[name])
        allowed = _MOST_TRIALS - len(_LADDERS["length"]) * (name != "length")
        for values in (ladder[place + 1 :], ladder[:place][::-1]):
            for value in values if self._best_setting is start else ():
                if (
                    len(self._tried) >= allowed
                    or self._shortfall(start | {name: value}, name) > _NEAR_TIE
                ):
                    break
        return self._best_setting is not start

    def _shortfall(self, setting: Setting, name: Any) -> float:
        """By how much this setting's loss exceeds the best, on the way along a ladder."""
        key = tuple(setting.values())
        if key not in self._tried:
            likely = {tuple(x.values()): x for x in (setting, *self._likely_next(setting, name))}
            self._runs = {
                key: self._runs.get(key) or (self._stages(likely[key]), [])
                for key in likely
                if key not in self._tried
            }
            size = len(self._train) + sum(self._train.shape) * _LADDERS["rank"][-1]
            width = min(thread_count(), 1 + _MOST_HELD // size)
            while not (trial := self._outcome(self._runs[key][1])):
                runs = [run for run in self._runs.values() if not self._outcome(run[1])]
                map_jobs(lambda run: run[1].append(next(run[0])), runs[:width])
            self._tried[key] = self._judged(setting, trial)
        return self._tried[key] - self._loss if self._best else 0.0

    def _likely_next(self, setting: Setting, name: Any) -> list[Setting]:
        """A step or two from the best, sooner on this ladder and those that follow it."""
        names = [x for x in self._ladders if (x == "length") == (name == "length")]
        steps = [
            (
                (names.index(other) - names.index(name)) % len(names) + abs(place - here),
                self._best_setting | {other: value},
            )
            for other in names
            for here in [self._ladders[other].index(setting[other])]
            for place, value in reversed(list(enumerate(self._ladders[other])))
            if abs(place - here) <= 2
        ]
        return [step[1] for step in sorted(steps, key=lambda step: step[0])]

    def _outcome(self, stages: list[Trial]) -> Trial | None:
        """The trial where it ends or falls too far behind the best, if it has come that far."""
        for stage, trial in enumerate(stages):
            limit = self._best.losses[stage] + _STAGES[stage][2] if self._best else math.inf
            if not trial.losses[-1] < limit or stage + 1 == len(_STAGES):
                return trial
        return None

    def _judged(self, setting: Setting, trial: Trial) -> float:
        options = trial.options
        is_whole = len(trial.losses) == len(_STAGES) and trial.losses[-1] < math.inf
        loss = min(trial.losses) if is_whole else math.inf
        is_best = loss < self._loss - _LEAST_GAIN
        if is_best:
            self._best = trial
            self._loss = loss
            self._best_setting = setting
            for row in self.table:
                row["chosen"] = False
        self.table.append(
            {
                "rank": trial.network.arguments["rank"],
                **{name: setting[name] for name in setting.keys() & {"neighbors"}},
                "transform": trial.transform.name,
                "lr": options.lr,
                "l2": options.l2,
                "smoothness": [
                    (options.smoothness or {}).get(m, 0.0) for m in range(self._train.order)
                ],
                "epochs": len(trial.history.train_loss),
                **dict(zip(("mae", "rmse"), trial.errors, strict=True)),
                "stopped": not is_whole,
                "chosen": is_best,
            }
        )
        if self._best:
            history = self._best.history
            self._report(len(self._tried), history.train_loss[history.best_epoch], None)
        return loss

    def _untrained(self, setting: Setting) -> Trial:
        options = self._options
        train = self._train
        chosen = {name: setting[name] for name in ("transform", "lr") if name in setting}
        if "rank" in setting:
            ranks = self._ranks(setting["rank"])
            chosen["rank"] = ranks if len(np.unique(ranks)) > 1 else int(np.max(ranks))
        if "neighbors" in setting:
            extras = options.model_options or {}
            chosen["model_options"] = {**extras, "neighbors": setting["neighbors"]}
        options = replace(options, **chosen)
        network = TorchModel.untrained(train.shape, options)
        signed = self._search.data.values.min() < 0
        transform = paper_transform(train, self._structure.units, options, signed)
        unit = float(np.var(transform.forward(train).values)) / len(train)
        smoothness = {
            mode: setting[mode] * unit for mode in range(train.order) if setting.get(mode)
        }
        steps = math.ceil(len(train) / network.batch_size(len(train), options))
        epochs = max(_LEAST_EPOCHS, _LEAST_STEPS // steps) * setting.get("length", 1)
        options = replace(
            options,
            l2=setting["l2"] * unit if "l2" in setting else options.l2,
            smoothness=smoothness or options.smoothness,
            epochs=options.epochs or epochs,
        )
        return Trial(options, transform, network)

    def _stages(self, setting: Setting) -> Iterator[Trial]:
        """A stage that diverges or collapses has an infinite loss."""
        trial = self._untrained(setting)
        valid = self._valid
        network = trial.network
        train, watched = (for_training(trial.transform, x, network) for x in (self._train, valid))
        for stage in range(len(_STAGES)):
            part = History()
            loss = math.inf
            history = copy.deepcopy(trial.history)
            with contextlib.suppress(Diverged):
                part = network.train(train, watched, _in_stage(trial.options, stage), False)
            if part.train_loss and not network.has_collapsed(train):
                filled = copy.deepcopy(network)
                filled.fill_untrained_rows(train, self._structure.ordered)
                predicted = trial.transform.inverse(valid.indices, filled.predict(valid.indices))
                loss = self._search.validation.loss(predicted)
                if loss < min(trial.losses, default=math.inf):
                    history.best_epoch = len(history.train_loss) + part.best_epoch
                    errors = mae(valid.values, predicted), rmse(valid.values, predicted)
                    trial = replace(trial, network=filled, errors=errors)
            history.train_loss += part.train_loss
            history.valid_loss += part.valid_loss
            epochs = *trial.best_epochs, part.best_epoch + 1
            trial = replace(
                trial, history=history, losses=(*trial.losses, loss), best_epochs=epochs
            )
            yield trial
