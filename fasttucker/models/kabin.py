"""KaBiN and its ancestor NeuTucF: neural Tucker factorisation."""

import math
import string
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from fasttucker.models.base import Rank
from fasttucker.models.tucker import CoreModel
from fasttucker.ops._entries import Indices


class KaBiN(CoreModel):
    """Neural Tucker factorisation with Kaiming initialisation and a bias.

    From "Robust Neural Tucker Factorization with Bias Correction and Adaptive Initialization":

    prediction = sigmoid(Σ_pqr core[p, q, r] a_i[p] b_j[q] c_k[r] + bias)

    Args:
        shape: the size of each of 2 to 6 modes.
        rank: one int, or one for each mode.
        bias: whether there is a bias, which starts at 0.
        init: "kaiming" draws from ±√(6 / fan-in), and "uniform" from (0, 1).
        seed: None draws from torch's global generator.
        sparse: give the factors sparse gradients, as `nn.Embedding` does.
    """

    sigmoid_output = True
    _has_sigmoid = True

    def __init__(
        self,
        shape: Iterable[int],
        rank: Rank = 5,
        bias: bool = True,
        init: str = "kaiming",
        seed: int | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__(shape, rank, sparse)
        if init not in ("kaiming", "uniform"):
            raise ValueError(f"init must be 'kaiming' or 'uniform', not {init!r}")
        limits = [math.sqrt(6 / fan_in) for fan_in in (*self.ranks, math.prod(self.ranks))]
        bounds = [(-limit, limit) if init == "kaiming" else (0.0, 1.0) for limit in limits]
        self._draw(bounds, bias, seed)

    def predict(self, indices: Tensor) -> Tensor:
        if type(self).logits is KaBiN.logits and "logits" not in self.__dict__:
            return self._scores(indices, sigmoid=True)
        return self.logits(indices).sigmoid()

    def logits(self, indices: Indices) -> Tensor:
        """The scores before the sigmoid, for a subclass whose `predict` has another activation."""
        return self._scores(indices, sigmoid=False)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        """Also take the layer names of the public research code."""
        state, prefix = arguments[:2]
        weight = state.pop(prefix + "tucker_linear_layer.weight", None)
        if weight is not None:
            fits = weight.numel() == self.core.numel()
            state[prefix + "core"] = weight.reshape(self.ranks) if fits else weight
            if self.bias is not None:
                state[prefix + "bias"] = weight.new_zeros(1)
            names = {"tucker_linear_layer.bias": "bias"}
            for mode, letter in enumerate(string.ascii_uppercase[: len(self.shape)]):
                names[f"embedding_layer_{letter}.weight"] = f"factors.{mode}"
            for old, new in names.items():
                if prefix + old in state:
                    state[prefix + new] = state.pop(prefix + old)
        super()._load_from_state_dict(*arguments, **options)


class NeuTucF(KaBiN):
    """`KaBiN` with U(0, 1) weights and no bias, from "Neural Tucker Factorization".

    This is the baseline M8 of KaBiN's paper. Arguments are as for `KaBiN`.
    """

    def __init__(
        self,
        shape: Iterable[int],
        rank: Rank = 5,
        bias: bool = False,
        init: str = "uniform",
        seed: int | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__(shape, rank, bias, init, seed, sparse)
