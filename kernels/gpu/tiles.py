"""The sizes of tiles, and arithmetic on them in the right precision."""

import torch
import triton
import triton.language as tl

# The least that tl.dot takes along the summed axis, and that tensor cores take along the columns.
SHORTEST_SUM = 16
NARROWEST_TILE = 8
# An H100's. A grid that loops over its work is a small multiple of this.
MULTIPROCESSORS = 132


def tile_for(size: int, largest: int = 2**20, smallest: int = SHORTEST_SUM) -> int:
    """The side of a tile that covers `size`, in several steps if it exceeds `largest`."""
    return min(max(1 << (size - 1).bit_length(), smallest), largest)


def tile_count(size: int, tile: int) -> int:
    # triton.cdiv is a compile-time function, and costs microseconds when the host calls it.
    return -(-size // tile)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def exact_precision(dtype: torch.dtype) -> str:
    """Full accuracy for `tl.dot`: float32 goes through tensor cores as three tf32 products."""
    return "ieee" if dtype == torch.float64 else "tf32x3"


def matmul_precision(dtype: torch.dtype) -> str:
    """The accuracy for `tl.dot` where it replaces a matrix product of torch's."""
    if dtype != torch.float64 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return "tf32"
    return exact_precision(dtype)


@triton.jit
def load_widened(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load zero where masked, and half precision as float32."""
    values = tl.load(pointers, mask=mask, other=0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def zeros_for(table: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """An accumulator for values loaded from `table`."""
    DTYPE: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    return tl.full(SHAPE, 0, DTYPE)


@triton.jit
def product(
    left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr, total: tl.tensor = None
) -> tl.tensor:
    """The matrix product, added to `total` if there is one."""
    # On an H100 this shape would be a tf32 `wgmma` m64n8k8, for which Triton's issue 10629 reports
    # illegal addresses. So few columns cost little as plain multiply-adds.
    if left.shape[0] >= 64 and right.shape[1] < 16:
        result = tl.dot(left, right, total, input_precision="ieee", out_dtype=left.dtype)
    else:
        result = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=left.dtype)
    return result


@triton.jit
def relu(values: tl.tensor) -> tl.tensor:
    return tl.where(values < 0, 0.0, values)  # Keeps NaN, which tl.maximum drops.


@triton.jit
def through_relu(slopes: tl.tensor, outputs: tl.tensor) -> tl.tensor:
    """From slopes at a ReLU's outputs to slopes at its inputs."""
    return tl.where(outputs <= 0, 0.0, slopes)
