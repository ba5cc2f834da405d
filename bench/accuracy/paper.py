"""The KaBiN paper's comparison and ablation, and the TGL paper's errors by rank."""

from pathlib import Path
from typing import Any

import numpy as np

from bench.accuracy import cases
from bench.accuracy.runs import on_split, print_header, print_row
from fasttucker import metrics

SEEDS = range(5)
SPLITS = (("nyc_taxi", 0.1), ("nyc_taxi", 0.2), ("pacific_oisst", 0.1))
TIME_MODE = 2
CP = {"model": "cp", "rank": 5, "transform": "log1p"}
# These two cost several times as much an epoch, so they take larger steps and fewer of them.
PERCEPTRON = {"lr": 0.01, "epochs": 60}
MODELS: dict[str, dict[str, Any]] = {
    "M1": CP,
    "M2": {**CP, "model_options": {"nonnegative": True}, "smoothness": {TIME_MODE: 1e-6}},
    "M3": {**CP, "model_options": {"nonnegative": True, "biases": True}},
    "M4": {**CP, "loss": "cauchy"},
    "M5": {"model": "ncf", **PERCEPTRON},
    "M6": {"model": "neumf", **PERCEPTRON},
    "M7": {"model": "bayes", "rank": 30},
    "M8": {"model": "neutucf"},
    "KaBiN": {"model": "kabin"},
    "auto": {},
}
ABLATION: dict[str, dict[str, Any]] = {
    "M8": MODELS["M8"],
    "uniform, bias": {"model": "kabin", "model_options": {"init": "uniform"}},
    "Kaiming, no bias": {"model": "kabin", "model_options": {"bias": False}},
    "KaBiN": MODELS["KaBiN"],
}
RANKS = (5, 10, 20)


def over_seeds(folder: Path, name: str, observed: float, label: str, options: dict) -> list[str]:
    runs = [
        on_split(folder, name, observed, "random", f"{label}-{seed}", seed=seed, **options)
        for seed in SEEDS
    ]
    mae, rmse, seconds = ([run[key] for run in runs] for key in ("mae", "rmse", "seconds"))
    spreads = [f"{np.mean(x):.3f} ± {np.std(x, ddof=1):.3f}" for x in (mae, rmse)]
    return [*spreads, f"{np.median(seconds):.1f}"]


def paper(folder: Path) -> None:
    for name, observed in SPLITS:
        print_header(f"{name} {observed:.0%}", "MAE", "RMSE", "CPU seconds")
        for label, options in MODELS.items():
            print_row(label, *over_seeds(folder, name, observed, label, options))
    print_header("Ablation, pacific_oisst 10%", "MAE", "RMSE", "CPU seconds")
    for label, options in ABLATION.items():
        print_row(label, *over_seeds(folder, *SPLITS[2], label, options))


def ranks(folder: Path) -> None:
    """A model gets nine tenths, and takes a tenth of those for validation."""
    print_header("Test NRE", "Model", *(f"Rank {rank}" for rank in RANKS))
    for name in ("movielens_small", "bbc_cooc"):
        train, test = cases.split(name, 0.9)
        mean = np.full(len(test), train.values.mean())
        print_row(name, "global mean", *[f"{metrics.nre(test.values, mean):.3f}"] * len(RANKS))
        for model in ("cp", "tgl", "costco"):
            runs = [
                on_split(folder, name, 0.9, "random", f"{model}-{rank}", model=model, rank=rank)
                for rank in RANKS
            ]
            print_row(name, model, *(f"{run['nre']:.3f}" for run in runs))
        auto = on_split(folder, name, 0.9, "random", "auto-0")
        print_row(name, "auto (own rank)", *[f"{auto['nre']:.3f}"] * len(RANKS))
