"""What every Triton launch shares: the device, compiler options and arithmetic precision."""

import os
import shutil
import subprocess
import sysconfig
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The least that tl.dot takes along the summed axis, and that tensor cores take along the columns.
SHORTEST_SUM = 16
NARROWEST_TILE = 8


def tile_for(size: int, largest: int, smallest: int = SHORTEST_SUM) -> int:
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


def on_device_of(tensor: Tensor) -> AbstractContextManager[Any]:
    """Make the tensor's GPU current. The interpreter's CPU tensors have index −1, a no-op."""
    return torch.cuda.device(tensor.get_device())


def launch(kernel: Any, grid: tuple[int, ...], place: Tensor, *args: Any, **options: Any) -> None:
    """Run a kernel on the current stream of the device that holds `place`."""
    if not all(grid):
        return
    try:
        with on_device_of(place):
            kernel[grid](*args, enable_fp_fusion=True, sanitize_overflow=False, **options)
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        if missing := _missing_build_tools():
            raise OSError(
                f"Triton builds its launcher at first use, and needs {missing}. On Debian and "
                f"Ubuntu: apt install gcc python3-dev. It failed with: {error}"
            ) from error
        raise


def _missing_build_tools() -> str:
    missing, compilers = [], [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        missing.append(f"a C compiler ({' or '.join(compilers)} was not found)")
    if not (header := Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h")).exists():
        missing.append(f"Python's headers ({header} was not found)")
    return " and ".join(missing)


@triton.jit
def load_widened(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load zero where masked, and half precision as float32."""
    values = tl.load(pointers, mask=mask, other=0.0)
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def zeros_for(table: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """An accumulator for values loaded from `table`."""
    DTYPE: tl.constexpr = tl.float64 if table.dtype.element_ty == tl.float64 else tl.float32
    return tl.full((HEIGHT, WIDTH), 0, DTYPE)


@triton.jit
def add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    # On an H100 this shape would be a tf32 `wgmma` m64n8k8, for which Triton's issue 10629 reports
    # illegal addresses. So few columns cost little as plain multiply-adds.
    if left.shape[0] >= 64 and right.shape[1] < 16:
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        total = tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total
