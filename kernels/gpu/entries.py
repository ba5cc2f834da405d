"""What every score's kernel does with a block of entries, before and after its own arithmetic.

`rows` holds the entries' row in each mode. `live` marks the entries that exist and lie inside the
tables. Any other entry has a slope of zero and stand-in rows, so that reading needs no mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fasttucker.kernels.gpu.losses import loss_and_slope
from fasttucker.kernels.gpu.sinks import add
from fasttucker.kernels.gpu.tiles import load_widened

# A kernel for a score starts with a `Job` and these. One compilation serves all their values.
BATCH_ARGUMENTS = ["indices", "entry_stride", "mode_stride", "count"]


class Head(NamedTuple):
    """What becomes of the scores: they fill `output`, pass `upstream` back, or meet `targets`.

    `squashed` is the output that `upstream` is the gradient of, if it went through the sigmoid.
    `sums` gathers each position's loss over the steps, so that no two programs share a sum.
    """

    sigmoid: int = 0  # The interpreter of Triton 3.6 takes no bool.
    output: Any = None
    upstream: Any = None
    squashed: Any = None
    loss: Any = None
    scale: Any = None
    sums: Any = None
    targets: Any = None
    weights: Any = None


class Job(NamedTuple):
    """Tensors on the host, pointers in a kernel. `parameters` are in the order of `spec.Score`.

    `gradients`, except in a forward pass, has a sink for each. For row-sparse Adam, `owners` has a
    table for each mode that receives, for each row in the batch, one entry that uses it.
    """

    parameters: Any
    sizes: Any
    head: Head
    gradients: Any = ()
    owners: Any = ()

    @property
    def is_step(self) -> bool:
        return self.head.targets is not None


@triton.jit
def block_entries(block: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def locate(
    job: Job,
    indices: tl.tensor,
    entry_stride: tl.tensor,
    mode_stride: tl.tensor,
    count: tl.tensor,
    entries: tl.tensor,
) -> tuple[tl.tuple, tl.tensor]:
    """Return `rows` and `live`, in the shape of the int64 `entries`."""
    live = entries < count
    # The last entry stands in past the end. A row outside the batch could bring a NaN.
    entries = tl.minimum(entries, count - 1)
    rows: tl.tuple = ()
    for mode in tl.static_range(len(job.sizes)):
        if indices is None:
            row = entries
        else:
            cells = indices + entries * entry_stride + mode * mode_stride.to(tl.int64)
            row = tl.load(cells).to(tl.int64)
            # Read as unsigned, a negative index is too large.
            inside = row.to(tl.uint64) < tl.cast(job.sizes[mode], tl.uint64)
            live &= inside
            row = tl.where(inside, row, 0)
        rows += (row,)
    return rows, live


@triton.jit
def load_rows(
    table: tl.tensor, rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    return load_widened(table + rows * WIDTH + columns, (columns >= 0) & (columns < WIDTH))


@triton.jit
def with_bias(job: Job, scores: tl.tensor) -> tl.tensor:
    """For a score whose last parameter is its bias, or None."""
    if job.parameters[-1] is not None:
        scores += tl.load(job.parameters[-1]).to(scores.dtype)
    return scores


@triton.jit
def add_bias_gradient(job: Job, program: tl.tensor, slopes: tl.tensor) -> None:
    add(job.gradients[-1], program, 0, tl.sum(slopes), None)


@triton.jit
def predictions_for(job: Job, scores: tl.tensor) -> tl.tensor:
    if job.head.sigmoid:
        scores = 1 / (1 + tl.exp(-scores))
    return scores


@triton.jit
def store_output(
    job: Job, scores: tl.tensor, entries: tl.tensor, live: tl.tensor, count: tl.tensor
) -> None:
    tl.store(job.head.output + entries, predictions_for(job, scores), mask=entries < count)
    tl.device_assert(live | (entries >= count), "fasttucker: an index is out of range")


@triton.jit
def upstream_slopes(job: Job, entries: tl.tensor, live: tl.tensor) -> tl.tensor:
    slopes = load_widened(job.head.upstream + entries, live)
    if job.head.squashed is not None:
        squashed = load_widened(job.head.squashed + entries, live)
        slopes *= squashed * (1 - squashed)
    return slopes


@triton.jit
def slopes_at(
    job: Job,
    scores: tl.tensor,
    entries: tl.tensor,
    rows: tl.tuple,
    live: tl.tensor,
    count: tl.tensor,
    records: tl.tensor = True,
) -> tl.tensor:
    """The slope at each entry's score. Without targets, the compiler drops the `scores`.

    Of the programs that share an entry, one `records` its loss.
    """
    if job.head.targets is None:
        slopes = upstream_slopes(job, entries, live)
    else:
        predictions = predictions_for(job, scores)
        targets = load_widened(job.head.targets + entries, live)
        scale = tl.load(job.head.scale)
        losses, slopes = loss_and_slope(predictions, targets, scale, job.head.loss)
        if job.head.sigmoid:
            slopes *= predictions * (1 - predictions)
        if job.head.weights is not None:
            weights = load_widened(job.head.weights + entries, live)
            losses *= weights
            slopes *= weights
        if records:
            tl.atomic_add(job.head.sums + entries, losses.to(tl.float64), mask=live, sem="relaxed")
            for mode in tl.static_range(len(job.owners)):
                tl.store(job.owners[mode] + rows[mode], entries.to(tl.int32), mask=live)
        slopes = tl.where(live, slopes / count.to(slopes.dtype), 0.0)
    return slopes
