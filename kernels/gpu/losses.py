"""Each loss and its slope, as defined by `spec.StepSettings`."""

import triton
import triton.language as tl

from fasttucker.kernels import spec

POISSON_FLOOR = tl.constexpr(spec.POISSON_FLOOR)


@triton.jit
def sign(values: tl.tensor) -> tl.tensor:
    return (values > 0).to(values.dtype) - (values < 0).to(values.dtype)


@triton.jit
def _log1p(values: tl.tensor) -> tl.tensor:
    """The second term restores what rounding took from 1 + x. The interpreter has no log1p."""
    shifted = 1 + values
    return tl.log(shifted) + (values - (shifted - 1)) / shifted


@triton.jit
def loss_and_slope(
    predictions: tl.tensor, targets: tl.tensor, scale: tl.tensor, LOSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    error = predictions - targets
    if LOSS == "mse":
        loss = error * error
        slope = 2 * error
    elif LOSS == "mae":
        loss = tl.abs(error)
        slope = sign(error)
    elif LOSS == "huber":
        slope = tl.where(tl.abs(error) > scale, scale * sign(error), error)
        loss = slope * (error - 0.5 * slope)
    elif LOSS == "cauchy":
        ratio = error / scale
        squared = ratio * ratio
        loss = _log1p(squared)
        slope = 2 * ratio / (scale * (1 + squared))
    elif LOSS == "quantile":
        slope = tl.where(error < 0, -scale, tl.where(error > 0, 1 - scale, 0.0))
        loss = slope * error
    elif LOSS == "logistic":
        tail = tl.exp(-tl.abs(predictions))
        loss = tl.maximum(predictions, 0.0) + _log1p(tail) - targets * predictions
        slope = tl.where(predictions < 0, tail, 1.0) / (1 + tail) - targets
    else:
        tl.static_assert(LOSS == "poisson")
        floor = tl.full((), POISSON_FLOOR, predictions.dtype)
        rate = tl.maximum(predictions, floor)
        loss = tl.abs(predictions) - targets * (tl.log(rate) + (predictions - rate) / floor)
        slope = sign(predictions) - targets / rate
    return loss, slope
