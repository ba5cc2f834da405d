"""Fitting the members that a model name stands for, and weighing them on held-out entries."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from fasttucker.completion.bayes import BayesSearch
from fasttucker.completion.members import Base, Bench, Candidate, Member
from fasttucker.completion.networks import Network, paper_transform
from fasttucker.completion.options import Options
from fasttucker.completion.rows import fit_row_effects
from fasttucker.completion.transforms import Transform, candidate_transforms
from fasttucker.data.observations import Observations
from fasttucker.training.history import History
from fasttucker.training.progress import Report


class Selection:
    """`candidates` in rising order of sophistication, and how to refit each on all the data."""

    def __init__(self, data: Observations, bench: Bench, options: Options) -> None:
        self.candidates: list[Candidate] = []
        self.history = History()
        self.choices: dict[str, Any] = {"rank": None, "lags": {}}
        self.interrupted = False
        self._data, self._bench, self._options = data, bench, options
        self._refits: dict[str, Callable[[Observations], Base]] = {}
        corrects = options.correction
        if corrects is None:
            corrects = options.model in ("auto", "interpolate")
        self._axes = "all" if corrects else None

    def add_network(self, progress: bool | Report | None) -> None:
        options, structure = self._options, self._bench.structure
        known, valid, _ = self._bench.folds[0]
        network = Network.untrained(self._data.shape, options)
        transform = paper_transform(
            known.data, structure.units, options, self._data.values.min() < 0
        )
        train, watched = (_for_training(transform, part, network) for part in (known.data, valid))
        try:
            self.history = network.train(train, watched, options, progress)
        except KeyboardInterrupt:
            self.interrupted = True
        network.fill_untrained_rows(train, structure.ordered)
        self.choices["rank"] = network.arguments["rank"]
        candidate = self._bench.tune(options.model, transform, [network], self._axes, unbias=False)
        self._add(candidate, lambda _: network)

    def add_statistical(self, trusted: Observations, report: Report) -> None:
        """The members of "auto", "interpolate" and "bayes"."""
        structure, model = self._bench.structure, self._options.model

        transforms = candidate_transforms(self._options.transform, trusted, structure.units)
        rival_loss = np.inf
        if model != "bayes":
            main = structure.axes[0] if structure.axes and self._axes else ()
            tried = [self._effects("local", t, main, self._axes and "main")[0] for t in transforms]
            transform = min(tried, key=self._bench.loss).member.transform
            self._add(*self._effects("means", transforms[0], (), None))
            if self._axes:
                self._add(*self._effects("local", transform, main, self._axes))
            rival_loss = self._bench.loss(self.candidates[-1])
        if model != "interpolate":
            self._add_bayes(transforms, rival_loss, report)

    def refitted(self, candidate: Candidate, data: Observations) -> Member:
        member = candidate.member
        return dataclasses.replace(member, base=self._refits[member.name](data))

    def _add(self, candidate: Candidate, refit: Callable[[Observations], Base]) -> None:
        self.candidates.append(candidate)
        self._refits[candidate.member.name] = refit

    def _effects(
        self, name: str, transform: Transform, without: tuple[int, ...], axes: str | None
    ) -> tuple[Candidate, Callable[[Observations], Base]]:
        def fit(data: Observations) -> Base:
            return fit_row_effects(transform.forward(data), self._bench.structure.ordered, without)

        bases = [fit(fold.known.data) for fold in self._bench.folds]
        return self._bench.tune(name, transform, bases, axes), fit

    def _add_bayes(self, transforms: list[Transform], rival_loss: float, report: Report) -> None:
        bench, steps = self._bench, itertools.count()
        search = BayesSearch(
            self._data, bench.folds, bench.structure, self._options,
            lambda loss: report(next(steps), loss, None),
        )  # fmt: skip
        chain = search.search(transforms, rival_loss)
        sampler = chain.sampler
        self.choices = {
            "rank": sampler.rank,
            "lags": {str(m): list(x) for m, x in sampler.lags.items()},
        }
        self.history = History(sampler.losses)
        candidate = bench.tune("bayes", chain.transform, search.fold_posteriors(chain), self._axes)
        self._add(candidate, lambda data: search.final_posterior(chain, data))


def _for_training(transform: Transform, data: Observations, network: Network) -> Observations:
    values = transform.forward(data).values.astype(np.float32)
    # Held-out values may lie beyond the training range, where a sigmoid cannot follow.
    return data.with_values(values.clip(0, 1) if network.module.sigmoid_output else values.clip(0))
