"""`decompose` against TensorLy and pyttb, in time to the same error.

    python -m bench.decomposition [WORD ...]      # only the cases whose names hold every word

The goal is 1% above the error of our default call, over the whole tensor, hidden entries too. Each
peer gets the fewest iterations that reach it, and so never pays to find out that it has converged.
"Default" is the ratio to our default call, which does pay. "Same stop" is the ratio to our loosest
`tol` that reaches the goal. A peer that runs `PATIENCE` times the target, and half a second,
without reaching the goal is given up, and its ratio is then a lower bound.
"""

import contextlib
import functools
import io
import logging
import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import pyttb
import tensorly
import torch
from pyttb.gcp.handles import Objectives
from pyttb.gcp.optimizers import LBFGSB
from tensorly import datasets, decomposition

import fasttucker as ft

TARGETS = {1.0: 2, 0.5: 5, 0.01: 30}  # For each share of the entries that is known.
PATIENCE = 1.5
# One thread's processor time is the same on a busy machine.
CLOCK = time.process_time if torch.get_num_threads() == 1 else time.perf_counter


class Case(NamedTuple):
    tensor: str
    method: str
    rank: int
    known: float

    def __str__(self):
        return f"{self.tensor}, {self.method} {self.rank}, {self.known:.0%} known"


BUNDLED = {"IL2data": 3, "covid19_serology": 4, "kinetic": 4, "indian_pines": 10}
GENERATED = {"normal 200x200x200": 10, "uniform 400x300x100": 8, "normal 60x50x40x50": 5}
CASES = [
    Case(tensor, method, rank, known)
    for known in TARGETS
    for method in ("cp", "tucker", "nonnegative")
    for tensor, rank in (BUNDLED | GENERATED).items()
    # A hundredth of the two smallest is fewer entries than a model has parameters.
    if known > 0.01 or tensor not in ("IL2data", "covid19_serology")
    if method != "nonnegative" or tensor.split()[0] in ("kinetic", "indian_pines", "uniform")
]


@functools.lru_cache(maxsize=1)
def tensor_of(name, is_tucker):
    """A generated one has the case's rank, and noise of a tenth of its deviation."""
    if name in BUNDLED:
        return np.ascontiguousarray(getattr(datasets, f"load_{name}")().tensor)
    kind, sizes = name.split()
    rng = np.random.default_rng(0)
    draw = getattr(rng, kind)
    rank = GENERATED[name]
    factors = [draw(size=(int(size), rank)) for size in sizes.split("x")]
    if is_tucker:
        exact = tensorly.tucker_to_tensor((draw(size=[rank] * len(factors)), factors))
    else:
        exact = tensorly.cp_to_tensor((None, factors))
    return np.ascontiguousarray(exact + 0.1 * exact.std() * rng.normal(size=exact.shape))


def peers_for(case, data):
    """Functions of a number of iterations. Each returns a function that gives the full result."""
    mask = ~np.isnan(data)
    filled = np.where(mask, data, np.nanmean(data))
    weights = None if mask.all() else mask.astype(float)
    ranks = [min(case.rank, size) for size in data.shape]
    dense = pyttb.tensor(filled)
    known = pyttb.tensor(mask.astype(float))

    def with_tensorly(init, iterations):
        options = {"n_iter_max": iterations, "init": init, "tol": 0, "random_state": 0}
        if case.method == "tucker":
            return decomposition.tucker(filled, ranks, mask=weights, **options).to_tensor
        if case.method == "cp":
            return decomposition.parafac(filled, case.rank, mask=weights, **options).to_tensor
        if weights is None:
            return decomposition.non_negative_parafac_hals(filled, case.rank, **options).to_tensor
        options["mask"] = weights
        return decomposition.non_negative_parafac(filled, case.rank, **options).to_tensor

    def with_pyttb(iterations):
        np.random.seed(0)
        if case.method == "tucker":
            result = pyttb.tucker_als(dense, ranks, 0, iterations, printitn=0)[0]
        elif case.method == "cp" and weights is None:
            result = pyttb.cp_als(dense, case.rank, 0, iterations, printitn=0)[0]
        else:
            lowest = 0 if case.method == "nonnegative" else -np.inf
            objective = (*pyttb.gcp.fg_setup.setup(Objectives.GAUSSIAN)[:2], lowest)
            solver = LBFGSB(maxiter=iterations)
            result = pyttb.gcp_opt(dense, case.rank, objective, solver, mask=known, printitn=0)[0]
        return lambda: result.full().double()

    peers = {f"TensorLy, {x}": functools.partial(with_tensorly, x) for x in ("svd", "random")}
    if weights is None or case.method != "tucker":  # pyttb has no Tucker with unknown entries.
        peers["pyttb"] = with_pyttb
    return peers


def timed(function, *arguments):
    """The result, and the best time of up to five calls within a quarter of a second."""
    times = []
    while len(times) < 5 and sum(times) < 0.25:
        start = CLOCK()
        result = function(*arguments)
        times.append(CLOCK() - start)
    return result, min(times)


def time_to(goal, run, error_of, limit):
    """The seconds that `run` needs, and whether it reached the goal within the limit."""
    low = 0
    high = 1
    while True:
        result, seconds = timed(run, high)
        if error_of(result()) <= goal:
            break
        if seconds > limit or high > 50_000:
            return seconds, False
        low = high
        high = 1 + int(high * min(4, 1.1 * limit / seconds + 0.2))
    while high - low > max(1, high // 5):
        middle = (low + high) // 2
        result, shorter = timed(run, middle)
        if error_of(result()) <= goal:
            high = middle
            seconds = shorter
        else:
            low = middle
    return seconds, True


def measure(case):
    truth = tensor_of(case.tensor, case.method == "tucker")
    data = np.where(np.random.default_rng(1).random(truth.shape) < case.known, truth, np.nan)
    method = "tucker" if case.method == "tucker" else "cp"

    def error_of(result):
        return np.sqrt(np.nansum((np.asarray(result) - truth) ** 2) / np.nansum(truth**2))

    def ours(options):
        return ft.decompose(data, case.rank, method, case.method == "nonnegative", **options)

    ours({"max_sweeps": 20})  # Compiles.
    model, default = timed(ours, {})
    error = error_of(model.reconstruct())
    loose = (timed(ours, {"tol": tol}) for tol in (0.3, 0.1, 0.01, 0.001))
    reached = (seconds for model, seconds in loose if error_of(model.reconstruct()) <= 1.01 * error)
    same_stop = min(default, next(reached, default))
    limit = max(0.5, PATIENCE * TARGETS[case.known] * default)
    times = {}
    for name, run in peers_for(case, data).items():
        times[name] = time_to(1.01 * error, run, error_of, limit)
        limit = min(limit, times[name][0]) if times[name][1] else limit
    best = min(times, key=lambda name: times[name][0])
    seconds, has_reached = times[best]
    ratios = [f"{'' if has_reached else '> '}{seconds / own:.1f}x" for own in (default, same_stop)]
    target = f"{TARGETS[case.known]}x"
    return [case, f"{error:.4f}", f"{1000 * default:.1f}", *ratios, target, best * has_reached]


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_grad_enabled(False)
    print("| Case | Error | Our ms | Default | Same stop | Target | Fastest peer |")
    print("|---" * 7 + "|")
    for case in CASES:
        if all(word in str(case) for word in sys.argv[1:]):
            with contextlib.redirect_stdout(io.StringIO()):
                cells = measure(case)
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
