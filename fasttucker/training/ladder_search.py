"""Coordinate search over ladders of values, with trials that stop early when they fall behind.

From a start, the search climbs one ladder at a time for as long as the loss falls, and goes round
again until nothing helps. Spare threads run ahead on the trials that it may want next, which
changes no result.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fasttucker.kernels.cpu.runtime.jobs import map_jobs
from fasttucker.kernels.cpu.runtime.threads import thread_count

Setting = dict[Any, Any]
MOST_TRIALS = 48
LAST = "length"  # The ladder whose trials cost the most, and so wait until all else has settled.
_LEAST_GAIN = 0.002
_NEAR_TIE = 0.02


class LadderSearch:
    """A subclass runs the trials. Each has `losses`, with one for every stage so far.

    After a stage, a trial's loss may exceed the best trial's by that stage's one of `margins`.
    Up to `width` trials run side by side.
    """

    def __init__(
        self,
        ladders: Mapping[Any, Sequence[Any]],
        start: Setting,
        margins: Sequence[float],
        width: int,
    ) -> None:
        self._ladders = ladders
        self._margins = margins
        self._width = width
        self._best_setting = start
        self._best: Any = None
        self._loss = math.inf
        self._tried: dict[tuple[Any, ...], float] = {}
        self._runs: dict[tuple[Any, ...], tuple[Iterator[Any], list[Any]]] = {}

    def _stages(self, setting: Setting) -> Iterator[Any]:
        """The trial after each stage. One that has failed has an infinite loss."""
        raise NotImplementedError

    def _record(self, setting: Setting, trial: Any, is_whole: bool) -> None:
        """Called for each trial that the search asked for, in its order."""
        raise NotImplementedError

    def _climb_all(self) -> None:
        self._shortfall(self._best_setting, next(iter(self._ladders), LAST))
        while any([self._climb(name) for name in self._ladders if name != LAST]):
            pass
        if LAST in self._ladders:
            self._climb(LAST)

    def _climb(self, name: Any) -> bool:
        """Goes on past a near tie, which may be a plateau or noise."""
        ladder = self._ladders[name]
        start = self._best_setting
        place = ladder.index(start[name])
        allowed = MOST_TRIALS - 3 * (name != LAST)  # Some are kept for the last ladder.
        for values in (ladder[place + 1 :], ladder[:place][::-1]):
            for value in values if self._best_setting is start else ():
                if len(self._tried) >= allowed:
                    break
                if self._shortfall(start | {name: value}, name) > _NEAR_TIE:
                    break
        return self._best_setting is not start

    def _shortfall(self, setting: Setting, name: Any) -> float:
        """By how much this setting's loss exceeds the best, on the way along a ladder."""
        key = tuple(setting.values())
        if key not in self._tried:
            trial = self._finished(setting, name)
            is_whole = len(trial.losses) == len(self._margins) and trial.losses[-1] < math.inf
            loss = self._tried[key] = min(trial.losses) if is_whole else math.inf
            if loss < self._loss - _LEAST_GAIN:
                self._best = trial
                self._loss = loss
                self._best_setting = setting
            self._record(setting, trial, is_whole)
        return self._tried[key] - self._loss if self._best else 0.0

    def _finished(self, setting: Setting, name: Any) -> Any:
        """Its trial. With each stage of that, the likeliest next trials take one too."""
        likely = {tuple(x.values()): x for x in (setting, *self._likely_next(setting, name))}
        self._runs = {
            key: self._runs.get(key) or (self._stages(likely[key]), [])
            for key in likely
            if key not in self._tried
        }
        _, stages = self._runs[tuple(setting.values())]
        while not (trial := self._outcome(stages)):
            runs = [run for run in self._runs.values() if not self._outcome(run[1])]
            map_jobs(
                lambda run: run[1].append(next(run[0])), runs[: min(self._width, thread_count())]
            )
        return trial

    def _likely_next(self, setting: Setting, name: Any) -> list[Setting]:
        """A step or two from the best, sooner on this ladder and those that follow it."""
        names = [x for x in self._ladders if (x == LAST) == (name == LAST)]
        found = []
        for other in names:
            turn = (names.index(other) - names.index(name)) % len(names)
            ladder = self._ladders[other]
            here = ladder.index(setting[other])
            for step in (2, 1, -1, -2):
                if 0 <= here + step < len(ladder):
                    found.append((turn + abs(step), {other: ladder[here + step]}))
        return [self._best_setting | change for _, change in sorted(found, key=lambda x: x[0])]

    def _outcome(self, stages: list[Any]) -> Any:
        """The trial where it ends or falls too far behind the best, if it has come that far."""
        for stage, trial in enumerate(stages):
            limit = self._best.losses[stage] + self._margins[stage] if self._best else math.inf
            if not trial.losses[-1] < limit or stage + 1 == len(self._margins):
                return trial
        return None
