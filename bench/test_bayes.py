"""The Gibbs sampler and `auto`: a sweep, a whole fit, and ten times the entries."""

import functools
import os

import numpy as np
import torch
from scipy.linalg import lapack
from threadpoolctl import ThreadpoolController

import fasttucker as ft
from bench.accuracy import cases
from bench.contest import OURS, Case, Entry, contest
from bench.jobs import short, training_step
from bench.workloads import TAXI, generated
from fasttucker.data import synthetic
from fasttucker.training.gibbs import Sampler

LAGS = (1, 2, 24, 168)
REAL = "FASTTUCKER_DATA" in os.environ
LABEL = "nyc_taxi 10%" if REAL else "generated traffic 10%"


@functools.cache
def observed():
    if REAL:
        return cases.split("nyc_taxi", 0.1)[0]
    return ft.read(synthetic.traffic(zones=30, days=61)).split(0.1, 0.9, seed=42)[0]


def sorted_entries(data, first_rows):
    for mode, column in enumerate(data.indices.T):
        order = np.argsort(column, kind="stable")
        starts = np.searchsorted(column[order], np.arange(data.shape[mode] + 1))
        others = np.delete(data.indices + first_rows[:-1].astype(np.int32), mode, axis=1)
        yield first_rows[mode], starts, others[order], data.values[order].astype(np.float32)


# More BLAS threads gain 5% at most here, and would go on spinning through our turn.
@ThreadpoolController().wrap(limits=1, user_api="blas")
def numpy_sweep(sampler, entries, rng):
    """One BLAS Gram matrix and one Cholesky solve a row, and none of the sampler's prior work."""
    rank = sampler.rank
    table, prior = sampler.table[:, :rank].copy(), np.eye(rank, dtype=np.float32)
    for first_row, starts, others, values in entries:
        products = functools.reduce(np.multiply, (table.take(rows, axis=0) for rows in others.T))
        normals = rng.standard_normal((len(starts) - 1, rank), np.float32)
        for row, normal in enumerate(normals):
            part = slice(starts[row], starts[row + 1])
            design = products[part]
            lower = np.linalg.cholesky(sampler.precision * (design.T @ design) + prior)
            target = sampler.precision * (values[part] @ design) + lower @ normal
            table[first_row + row] = lapack.spotrs(lower, target, lower=True)[0]


def hours(series):
    return generated((17_000, series), 17_000 * series // 2)


def sweep(source, rank, lags, contender):
    roots = np.sqrt(source().values)
    data = source().with_values((roots - roots.mean()) / roots.std())
    sampler = Sampler(data, rank, 0, {int(np.argmax(data.shape)): lags})
    for _ in range(5):
        sampler.sweep()
    entries = list(sorted_entries(data, sampler.first_rows))
    numpy = functools.partial(numpy_sweep, sampler, entries, np.random.default_rng(0))
    return Entry(sampler.sweep if contender == OURS else numpy, len(data))


@functools.cache
def kabin_epochs():
    """The fused `fit` follows the naive model, so it says how long that would need."""
    return len(ft.Completer("kabin", seed=42, patience=20).fit(observed()).history.train_loss)


def whole_fit(contender):
    """Naive KaBiN is timed over one epoch, without validation, and counted for all its epochs."""
    data = observed()
    if contender == OURS:
        return Entry(lambda: ft.Completer().fit(data), len(data))
    train, _ = data.split(0.9, 0.1)
    targets = torch.tensor(np.log1p(train.values) / np.log1p(train.values.max())).float()
    batches = list(zip(torch.tensor(train.indices).split(1024), targets.split(1024), strict=True))
    step = training_step(ft.reference.KaBiN(data.shape, seed=0), contender)
    return Entry(lambda: [step(*batch) for batch in batches], len(data) / kabin_epochs())


def scaling(contender):
    data = generated(TAXI, 1_000_000 if contender == OURS else 100_000)
    return Entry(lambda: ft.Completer("bayes", rank=16).fit(data), len(data))


test_speed = contest(
    [
        *(
            Case(
                f"Gibbs sweep, rank {rank}, {'ours with 4 lags' if lags else 'no lags'}, {label}",
                functools.partial(sweep, source, rank, lags),
                ("NumPy",),
                target,
                thread_counts=[1],
            )
            for label, source, rank, lags, target in (
                (LABEL, observed, 30, (), 12),
                *((LABEL, observed, rank, LAGS, None) for rank in (4, 16, 30, 64)),
                ("17,000 hours × 7", functools.partial(hours, 7), 4, LAGS, None),
                ("17,000 hours × 36", functools.partial(hours, 36), 16, LAGS, None),
            )
        ),
        Case(f"auto against KaBiN to convergence, {LABEL}", whole_fit, ("naive",), 10),
        Case(
            f"bayes, rank 16, {short(1_000_000)} entries",
            scaling,
            ("ours at 100k entries",),
            round(10 / 12, 2),
            thread_counts=[torch.get_num_threads()],
        ),
    ]
)
