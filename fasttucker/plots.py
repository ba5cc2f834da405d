"""Pictures of a fit. Each function draws on `ax`, or on a new figure, and returns the figure."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fasttucker.completion.completer import Completer
from fasttucker.data.groups import number_groups
from fasttucker.io.labels.labelled import Labelled

try:
    from matplotlib.dates import ConciseDateFormatter
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError("plots need matplotlib, which the extra fasttucker[plot] installs") from None

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OBSERVED = "#333333"
_MODEL = "#d55e00"
_SHOWN_STEPS = 200


def learning_curve(completer: Completer, ax: "Axes | None" = None) -> Figure:
    """The loss by epoch, or by sweep of the sampler."""
    ax = _axes(ax)
    history = completer.history
    curves = {"training": history.train_loss, "validation": history.valid_loss}
    for (name, losses), colour in zip(curves.items(), (_OBSERVED, _MODEL), strict=True):
        if losses:
            ax.plot(range(1, len(losses) + 1), losses, color=colour, label=name)
    if history.train_loss:
        ax.set_yscale("log" if min(history.train_loss + history.valid_loss) > 0 else "linear")
        ax.legend(frameon=False)
    else:
        ax.text(0.5, 0.5, "This model has no epochs", ha="center", transform=ax.transAxes)
    step = "sweep" if completer.model is None else "epoch"
    ax.set(title="Learning curve", xlabel=step, ylabel="loss on scaled values")
    return _figure(ax)


def held_out(completer: Completer, ax: "Axes | None" = None) -> Figure:
    """Predicted against actual, for entries that the model had not seen."""
    ax = _axes(ax)
    actual, predicted = completer.held_out
    ax.scatter(actual, predicted, s=6, alpha=0.4, color=_MODEL, linewidths=0)
    ends = [min(actual.min(), predicted.min()), max(actual.max(), predicted.max())]
    ax.plot(ends, ends, color=_OBSERVED, linewidth=0.8)
    scale = "log" if 0 < 100 * ends[0] < ends[1] else "linear"
    ax.set(
        title="Held-out entries", xlabel="actual", ylabel="predicted", xscale=scale, yscale=scale
    )
    return _figure(ax)


def series(
    completer: Completer,
    data: Any,
    where: dict[str, Any] | None = None,
    level: float = 0.9,
    steps: int = _SHOWN_STEPS,
    ax: "Axes | None" = None,
) -> Figure:
    """The stretch of `steps` steps of one series that best shows its filled gaps.

    `where` gives a label for each mode but time, such as {"station": "north"}.
    """
    ax = _axes(ax)
    known = completer.open(data).data
    ordered = known.time_modes or completer.report["interpolation_axis"] or range(known.order)
    along = max(ordered, key=known.shape.__getitem__)
    others = [mode for mode in range(known.order) if mode != along]
    rows = _pick_series(known, others, along, where)
    own = (known.indices[:, others] == rows).all(axis=1)
    observed = np.full(known.shape[along], np.nan)
    observed[known.indices[own, along]] = known.values[own]
    window = _busiest_window(np.isnan(observed), steps)
    gaps = np.isnan(observed[window])
    observed = observed[window]
    cells = np.insert(np.tile(rows, (gaps.sum(), 1)), along, window[gaps], axis=1)
    fill = completer.fill(known, cells, level, False)
    values, low, high = np.tile(observed, (3, 1))
    assert fill.interval is not None
    values[gaps] = fill.values
    low[gaps], high[gaps] = fill.interval

    axis = known.axes[along]
    x = window if axis.kind == "text" else axis.labels[window]
    ax.fill_between(x, low, high, color=_MODEL, alpha=0.2, lw=0, label=f"{level:.0%} interval")
    ax.plot(x, values, "o-", markevery=gaps, color=_MODEL, lw=1, ms=2.5, label="filled")
    ax.plot(x, observed, "o-", color=_OBSERVED, lw=1, ms=2.5, label="observed")
    if axis.kind == "date":
        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    names = [
        f"{known.axes[mode].name} {known.axes[mode].labels[row]}"
        for mode, row in zip(others, rows, strict=True)
    ]
    # Dollar signs in the user's labels are not mathematics.
    ax.set_title(", ".join(names), parse_math=False)
    ax.set_xlabel(axis.name, parse_math=False)
    ax.set_ylabel(known.value, parse_math=False)
    ax.margins(x=0.01, y=0.15)
    ax.legend(frameon=False, ncols=3, loc="upper right")
    return _figure(ax)


def overview(completer: Completer, data: Any, level: float = 0.9) -> Figure:
    """All three pictures in one figure."""
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    axes = figure.subplot_mosaic("SS;LH")
    series(completer, data, level=level, ax=axes["S"])
    learning_curve(completer, axes["L"])
    held_out(completer, axes["H"])
    return figure


def _axes(ax: "Axes | None") -> "Axes":
    ax = ax or Figure(figsize=(8, 3.5), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def _figure(ax: Any) -> Figure:
    return ax.figure


def _pick_series(
    data: Labelled, others: list[int], along: int, where: dict[str, Any] | None
) -> np.ndarray:
    """The rows of the series that is asked for, or of the one nearest to two thirds observed."""
    if where is None:
        groups = number_groups(data.indices, others)[0]
        shares = np.bincount(groups) / data.shape[along]
        best = (np.abs(shares - 2 / 3) + (shares == 1)).argmin()
        return data.indices[np.argmax(groups == best), others]
    axes = [data.axes[mode] for mode in others]
    if set(where) != {axis.name for axis in axes}:
        raise ValueError(f"where needs one label for each of {[axis.name for axis in axes]}")
    return np.concatenate([axis.locate(pd.DataFrame([where])[[axis.name]]) for axis in axes])


def _busiest_window(missing: np.ndarray, steps: int) -> np.ndarray:
    """The stretch that is nearest to a third missing."""
    steps = min(steps, len(missing))
    totals = np.concatenate([[0], np.cumsum(missing)])
    counts = totals[steps:] - totals[:-steps]
    return np.arange(steps) + (np.abs(counts / steps - 1 / 3) + (counts == 0)).argmin()
