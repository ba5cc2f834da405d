"""The held-out entries on which components are tuned and weighed."""

from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.structure import Structure
from fasttucker.completion.validation.holdout import Fold, all_held_out


@dataclass
class Validation:
    """`truth` has the folds' held-out entries in order, and `kinds` their kinds of gap."""

    folds: list[Fold]
    structure: Structure

    def __post_init__(self) -> None:
        self.truth = all_held_out(self.folds)
        self.kinds = np.concatenate([fold.long for fold in self.folds]).astype(np.intp)

    def loss(self, predicted: np.ndarray) -> float:
        return self.structure.variables.loss(self.truth, predicted, self.kinds)
