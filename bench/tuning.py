"""`Completer(model, tune=True)` against the KaBiN paper: `python -m bench.tuning [MODEL ...]`.

It needs FASTTUCKER_DATA. `--torch` also times one plain-torch fit to convergence, with the paper's
settings, on the same entries.
"""

import argparse
import time

import fasttucker as ft
from bench.accuracy import cases
from bench.accuracy.runs import print_header, print_row
from fasttucker.completion.components import network

# By the share observed: the paper's MAE and RMSE for KaBiN, and our own limit on the RMSE.
TARGETS = {0.1: (3.93, 6.94, 6.3), 0.2: (3.84, 6.80, 6.80)}


def timed_fit(train, test, model, **options):
    start = time.perf_counter(), time.process_time()
    completer = ft.Completer(model, progress=False, **options).fit(train)
    seconds = time.perf_counter() - start[0], time.process_time() - start[1]
    return completer.report, completer.score(test), [f"{each:.1f}" for each in seconds]


def main(models, shares, with_torch):
    print_header(
        "nyc_taxi", "Model", "MAE", "RMSE", "Seconds", "CPU s", "Trials", "Chosen", "Targets"
    )
    for share in shares:
        train, test = cases.split("nyc_taxi", share)
        for model in models:
            timed_fit(train, test, model, epochs=1)  # Compiles.
            report, errors, seconds = timed_fit(train, test, model, tune=True)
            (best,) = (trial for trial in report["trials"] if trial["chosen"])
            chosen = f"rank {best['rank']}, {best['transform']}, lr {best['lr']}"
            mae, rmse = errors["mae"], errors["rmse"]
            met = mae < TARGETS[share][0] and rmse < min(TARGETS[share][1:])
            cells = f"{mae:.3f}", f"{rmse:.3f}", *seconds, len(report["trials"]), chosen
            print_row(f"{share:.0%}", model, *cells, "met" if met else "missed")
        if with_torch:
            recipe = network._RECIPES["kabin"]
            network._RECIPES["kabin"] = recipe._replace(build=ft.reference.KaBiN)
            _, errors, seconds = timed_fit(train, test, "kabin")
            network._RECIPES["kabin"] = recipe
            cells = f"{errors['mae']:.3f}", f"{errors['rmse']:.3f}", *seconds
            print_row(f"{share:.0%}", "kabin in plain torch", *cells, 1, "the paper's", "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["kabin"])
    parser.add_argument("--observed", type=float, nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--torch", action="store_true")
    arguments = parser.parse_args()
    main(arguments.models, arguments.observed, arguments.torch)
