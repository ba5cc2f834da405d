"""The gradient of the penalty on differences between a factor's neighbouring rows."""

import triton
import triton.language as tl
from torch import Tensor

from fasttucker.kernels.gpu.launch import launch
from fasttucker.kernels.gpu.tiles import load_widened, tile_count

BLOCK = 256


@triton.jit
def _smoothness_kernel(
    gradient: tl.tensor,
    factor: tl.tensor,
    weight: tl.tensor,
    length: tl.tensor,
    rank: tl.tensor,
    NONNEGATIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = cells < length
    # A row at either end stands in for its missing neighbour, which makes that difference zero.
    before = load_widened(factor + tl.where(cells >= rank, cells - rank, cells), mask)
    after = load_widened(factor + tl.where(cells + rank < length, cells + rank, cells), mask)
    own = load_widened(factor + cells, mask)
    if NONNEGATIVE:
        before = tl.abs(before)
        own = tl.abs(own)
        after = tl.abs(after)
    slopes = 2 * tl.load(weight) * ((own - before) + (own - after))
    tl.atomic_add(gradient + cells, slopes, mask=mask, sem="relaxed")


def add_smoothness_gradient(
    gradient: Tensor, factor: Tensor, weight: Tensor, nonnegative: bool
) -> None:
    """Not a part of Adam's launch, where other programs are overwriting the neighbours."""
    grid = (tile_count(factor.numel(), BLOCK),)
    arguments = gradient, factor, weight, factor.numel(), factor.shape[1]
    launch(_smoothness_kernel, grid, factor, arguments, (nonnegative, BLOCK))
