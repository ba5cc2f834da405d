"""The Tucker score."""

from collections.abc import Iterable, Sequence
from types import ModuleType

from torch import Tensor

from fasttucker.ops._checks import check_core_size
from fasttucker.ops._entries import Indices, count_and_ranks, gather_rows, indices_in, score_entries
from fasttucker.ops._fused import FusedOp, Gradients, Inputs, Kept, register


def tucker_dot(
    factors: Iterable[Tensor],
    core: Tensor,
    indices: Indices | None = None,
    bias: Tensor | None = None,
    sigmoid: bool = False,
) -> Tensor:
    """z = Σ_pqr core[p, q, r] a[p] b[q] c[r] + bias, without building the outer product.

    Args:
        factors: 2 to 6 matrices, (rows of the mode, rank of the mode).
        core: one axis for each mode, as long as its rank; at most 2²⁰ elements.
        indices: as for `cp_dot`.
        bias: one element, or None.
        sigmoid: return sigmoid(z), in the same pass.

    Returns:
        The scores, in the shape of the batch.
    """
    if not isinstance(core, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        raise TypeError("core and bias must be tensors")
    if bias is None:
        return score_entries(_TUCKER_DOT, factors, indices, (core,), bool(sigmoid))
    if bias.ndim != 1 and bias.numel() == 1:
        bias = bias.reshape(1)
    return score_entries(_BIASED_TUCKER_DOT, factors, indices, (core, bias), bool(sigmoid))


class _TuckerDot(FusedOp):
    launchers = "tucker"
    names = "indices", "factors, core and bias"

    def __init__(self, name: str, has_bias: bool) -> None:
        super().__init__(name)
        self._has_bias = has_bias

    def _split(self, params: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor, Tensor | None]:
        """The factors, the core and the bias."""
        if self._has_bias:
            return params[:-2], params[-2], params[-1]
        return params[:-1], params[-1], None

    def output_shape(self, inputs: Inputs) -> tuple[int, ...]:
        factors, core, bias = self._split(inputs.params)
        count, ranks = count_and_ranks(inputs.constants, factors)
        if core.shape != ranks:
            raise ValueError(f"the core has shape {tuple(core.shape)} but the ranks are {ranks}")
        check_core_size(core.numel())
        if bias is not None and bias.shape != (1,):
            raise ValueError(f"bias must have one element, not shape {tuple(bias.shape)}")
        return (count,)

    def contracted(self, inputs: Inputs) -> Tensor:
        """The widest mode's rows times the core, and then a reduction for each other mode."""
        factors, core, bias = self._split(inputs.params)
        rows = gather_rows(factors, indices_in(inputs.constants))
        widest = list(core.shape).index(max(core.shape))
        partial = rows.pop(widest) @ core.movedim(widest, 0).reshape(core.shape[widest], -1)
        for row in rows:
            rank = row.shape[1]
            blocks = partial.reshape(row.shape[0], rank, partial.shape[1] // rank)
            partial = (blocks * row[:, :, None]).sum(1)
        scores = partial[:, 0] if bias is None else partial[:, 0] + bias
        return scores.sigmoid() if inputs.option else scores

    def forward(self, kernels: ModuleType, inputs: Inputs, kept: Kept) -> Tensor:
        factors, core, bias = self._split(inputs.params)
        indices = indices_in(inputs.constants)
        return kernels.forward(factors, core, indices, bias, inputs.option, kept)

    def backward(
        self,
        kernels: ModuleType,
        inputs: Inputs,
        grad: Tensor,
        needs: Sequence[bool],
        activated: Tensor | None,
        kept: Kept,
    ) -> Gradients:
        factors, core, _ = self._split(inputs.params)
        indices = indices_in(inputs.constants)
        with_bias = needs if self._has_bias else (*needs, False)
        grads = kernels.backward(grad, factors, core, indices, with_bias, activated, kept)
        return grads[: len(needs)]


_TUCKER_DOT = _TuckerDot("tucker_dot", has_bias=False)
_BIASED_TUCKER_DOT = _TuckerDot("biased_tucker_dot", has_bias=True)
register(
    "tucker_dot(Tensor[] factors, Tensor core, Tensor? indices, Tensor? bias) -> Tensor", tucker_dot
)
