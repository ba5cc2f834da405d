"""`auto` against every baseline and our networks, its intervals, and wild readings."""

import functools
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from bench.accuracy import baselines, cases
from bench.accuracy.runs import measure, on_split, print_header, print_row

SPLITS = list(itertools.product(cases.TENSORS, (0.1, 0.8), ("random", "fibres")))
# Each network stops early, or else after this many entries. The slow ones take larger steps.
BUDGETS: dict[str, tuple[int, dict[str, Any]]] = {
    "kabin": (10**8, {}),
    "neutucf": (10**8, {}),
    "cp": (10**8, {}),
    "tgl": (10**7, {"lr": 0.01}),
    "costco": (4 * 10**6, {"lr": 0.01}),
    "ncf": (4 * 10**6, {"lr": 0.01}),
    "neumf": (4 * 10**6, {"lr": 0.01}),
}


def baseline_errors(name: str, observed: float, gaps: Any) -> dict[str, list[float]]:
    train, test = cases.split(name, observed, gaps)
    found = baselines.predictions(train, test.indices, cases.TENSORS[name])
    return {label: cases.rmse_by_variable(name, test, values) for label, values in found.items()}


def network_errors(folder: Path, name: str, observed: float, gaps: Any) -> dict[str, list[float]]:
    errors = {}
    for model, (budget, options) in BUDGETS.items():
        epochs = int(np.clip(budget / (observed * len(cases.load(name))), 2, 300))
        run = on_split(folder, name, observed, gaps, model, model=model, epochs=epochs, **options)
        errors[model] = run["by_variable"]
    return errors


def _compare(ours: list[float], rivals: dict[str, list[float]]) -> str:
    """The variable on which `ours` fares worst against its best rival."""
    ratios = np.array(ours) / np.array(list(rivals.values()))
    return f"{ratios.max():.3f} ({list(rivals)[ratios.max(axis=1).argmax()]})"


def tensors(folder: Path) -> None:
    columns = "RMSE", "To best baseline", "To best network"
    print_header("Tensor", "Observed", "Gaps", *columns, "Coverage", "Worst decile", "CPU seconds")
    for split in SPLITS:
        name, observed, gaps = split
        key = f"{name}-{observed}-{gaps}-baselines"
        peers = cases.remembered(folder, key, functools.partial(baseline_errors, *split))
        auto = on_split(folder, *split, "auto-0")
        groups = peers, network_errors(folder, *split)
        print_row(
            name, f"{observed:.0%}", gaps, f"{auto['rmse']:.4g}",
            *(_compare(auto["by_variable"], rivals) for rivals in groups),
            f"{auto['coverage']:.1%}", f"{auto['worst_decile']:.1%}", f"{auto['seconds']:.0f}",
        )  # fmt: skip


def wild(folder: Path) -> None:
    name = "guangzhou_small"
    train, test = cases.split(name, 0.8)
    values, count = train.values.copy(), len(train) // 1000
    rng = np.random.default_rng(0)
    values[rng.choice(len(train), count, replace=False)] = rng.uniform(500, 1500, count)
    spoilt = cases.remembered(
        folder, f"{name}-wild-auto", lambda: measure(name, train.with_values(values), test)
    )
    print_header(f"{name} 80%", "RMSE", "Suspects")
    clean = on_split(folder, name, 0.8, "random", "auto-0")
    for label, run in (("clean", clean), (f"{count} wild values", spoilt)):
        print_row(label, f"{run['rmse']:.3f}", run["report"]["suspect_count"])
