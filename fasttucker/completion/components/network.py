"""The papers' models, with their papers' transforms and settings."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fasttucker import models
from fasttucker.completion.analysis.effects import fill_empty_rows
from fasttucker.completion.analysis.transforms import Scaling, Transform, fit_transform
from fasttucker.completion.analysis.variables import Variables
from fasttucker.completion.components.corrected import Corrected
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.options import FIT_SETTINGS, Options
from fasttucker.completion.state import State
from fasttucker.data.observations import Observations
from fasttucker.training.history import History
from fasttucker.training.loop import fit, prefers_sparse
from fasttucker.training.prediction import predict
from fasttucker.training.progress import Report

# An epoch of small data has few steps. Without these floors a model stops on its starting plateau,
# or later on the noise in its validation loss.
_BATCH_SIZE, _MIN_BATCH_SIZE, _MIN_STEPS_PER_EPOCH = 1024, 32, 8
_PATIENCE, _MIN_PATIENT_STEPS = 20, 5000


class _Recipe(NamedTuple):
    build: Any
    rank: int
    transform: str
    scaling: Scaling


# The KaBiN paper logs the values and maps them to [0, 1]. The TGL paper takes ratings as they are,
# so its models get the values divided by their typical size.
_RECIPES = {
    "kabin": _Recipe(models.KaBiN, 5, "log1p", "range"),
    "neutucf": _Recipe(models.NeuTucF, 5, "log1p", "range"),
    "ncf": _Recipe(models.NCF, 5, "log1p", "range"),
    "neumf": _Recipe(models.NeuMF, 5, "log1p", "range"),
    "cp": _Recipe(models.CP, 10, "none", "magnitude"),
    "tgl": _Recipe(models.TGL, 10, "none", "magnitude"),
    "costco": _Recipe(models.CoSTCo, 10, "none", "magnitude"),
}


@dataclass(frozen=True)
class Network:
    """A torch model, and the arguments that build it again."""

    name: str
    arguments: dict[str, Any]
    module: Any

    @classmethod
    def untrained(cls, shape: tuple[int, ...], options: Options) -> "Network":
        recipe = _RECIPES[options.model]
        rank = recipe.rank if options.rank is None else np.asarray(options.rank).tolist()
        extras = {key: np.asarray(x).tolist() for key, x in (options.model_options or {}).items()}
        arguments = {**extras, "shape": shape, "rank": rank}
        module = recipe.build(**arguments, seed=options.seed)
        return cls(options.model, arguments, module.to(options.device or "cpu"))

    @classmethod
    def from_state(cls, state: State, device: Any) -> "Network":
        name, arguments, weights = state["name"], state["arguments"], state["weights"]
        # On the meta device nothing is allocated before the weights are seen to match.
        with torch.device("meta"):
            module = _RECIPES[name].build(**arguments, seed=0)
        tensors = {
            key: torch.tensor(array, device=device or "cpu") for key, array in weights.items()
        }
        module.load_state_dict(tensors, assign=True)
        return cls(name, arguments, module)

    def state(self) -> State:
        weights = {key: tensor.cpu().numpy() for key, tensor in self.module.state_dict().items()}
        return {"name": self.name, "arguments": self.arguments, "weights": weights}

    def predict(self, indices: np.ndarray) -> np.ndarray:
        return predict(self.module, indices).cpu().numpy()

    def train(
        self,
        train: Observations,
        valid: Observations,
        options: Options,
        progress: bool | Report | None,
    ) -> History:
        """Fit working values, stopping early on the validation entries whose rows are trained."""
        settings = {key: x for key in FIT_SETTINGS if (x := getattr(options, key)) is not None}
        batch_size = min(_BATCH_SIZE, max(_MIN_BATCH_SIZE, len(train) // _MIN_STEPS_PER_EPOCH))
        steps = -(-len(train) // batch_size)
        settings.setdefault("patience", max(_PATIENCE, _MIN_PATIENT_STEPS // steps))
        batch_size = settings.setdefault("batch_size", batch_size)
        if not options.smoothness:
            settings.setdefault("sparse", prefers_sparse(self.module, batch_size))
        pairs = zip(_seen_rows(train), valid.indices.T, strict=True)
        warm = np.all([seen[rows] for seen, rows in pairs], axis=0)
        watched = valid.take(warm) if warm.any() else None
        return fit(self.module, train, watched, seed=options.seed, progress=progress, **settings)

    def fill_untrained_rows(self, train: Observations, ordered: Collection[int]) -> None:
        untrained = False
        for mode, seen in enumerate(_seen_rows(train)):
            for parameter in () if seen.all() else self.module.row_tables()[mode]:
                table, untrained = parameter.detach().cpu(), True
                fill_empty_rows(table.numpy(), seen, mode in ordered)
                parameter.detach().copy_(table)
        if untrained and isinstance(self.module, models.TGL):
            self.module.rebuild_graphs()


def _seen_rows(data: Observations) -> list[np.ndarray]:
    seen = [np.zeros(size, bool) for size in data.shape]
    for flags, rows in zip(seen, data.indices.T, strict=True):
        flags[rows] = True
    return seen


def paper_transform(
    train: Observations, units: Variables, options: Options, signed: bool
) -> Transform:
    recipe, name = _RECIPES[options.model], options.transform
    if name == "auto":
        name = "none" if signed else recipe.transform
    return fit_transform(name, train, units, recipe.scaling)


def _for_training(transform: Transform, data: Observations, network: Network) -> Observations:
    values = transform.forward(data).values.astype(np.float32)
    # Held-out values may lie beyond the training range, where a sigmoid cannot follow.
    return data.with_values(values.clip(0, 1) if network.module.sigmoid_output else values.clip(0))


class PaperModel(Corrected):
    base: Network

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        options, validation = search.options, search.validation
        structure, known, valid = validation.structure, *validation.folds[0][:2]
        network = Network.untrained(search.data.shape, options)
        signed = search.data.values.min() < 0
        transform = paper_transform(known.data, structure.units, options, signed)
        train, watched = (_for_training(transform, part, network) for part in (known.data, valid))
        try:
            search.history = network.train(train, watched, options, search.progress)
        except KeyboardInterrupt:
            search.choices["interrupted"] = True
        network.fill_untrained_rows(train, structure.ordered)
        search.choices["rank"] = network.arguments["rank"]
        axes = structure.directions if options.corrects else ()
        return cls.tuned(validation, transform, [network], lambda _: network, axes, unbias=False)

    @staticmethod
    def read_base(state: State, device: Any) -> Network:
        return Network.from_state(state, device)

    @property
    def module(self) -> torch.nn.Module:
        return self.base.module
