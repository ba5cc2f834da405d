"""Three models on made-up data. A first run compiles, so one model has a process of its own."""

import multiprocessing
import signal
from pathlib import Path
from typing import Any

import fasttucker as ft

_OBSERVED = 0.1
_SPLIT_SEED = 42


def demo(plot: Path | None, json: bool) -> None:
    # The second process starts up while this one imports, and leaves Ctrl-C to it.
    context = multiprocessing.get_context("spawn")
    with context.Pool(1, _prepare) as pool:
        from fasttucker.cli.comparison import run_trial, show_trials
        from fasttucker.cli.settings import check_outputs, draw
        from fasttucker.data import synthetic

        check_outputs([], [], plot)
        data = ft.read(synthetic.traffic())
        data.notes.append(
            "made-up trips by origin, destination and hour; a first run also compiles"
        )
        parts: Any = data.split(_OBSERVED, 1 - _OBSERVED, seed=_SPLIT_SEED)
        kabin = pool.apply_async(
            run_trial, (ft.Completer("kabin", lr=0.01, progress=False), *parts)
        )
        auto = ft.Completer("auto")
        first = run_trial(auto, *parts)
        last = run_trial(ft.Completer("interpolate"), *parts)
        trials = [first, kabin.get(), last]
    draw(plot, auto, parts[0])
    show_trials(trials, data, parts[1], "random", json)


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    ft.KaBiN  # noqa: B018 - loads torch.
