import numpy as np
import pytest

from fasttucker.data.observations import Observations
from fasttucker.kernels.cpu.bayes import gibbs as kernels
from fasttucker.training.gibbs import Sampler
from fasttucker.training.gibbs_priors import PRIOR_SCATTER, draw_prior
from tests.completion.planted import entries, low_rank


def innovation_map(prior, count, rank):
    """The dense matrices F and W of the prior F (x − mean) ~ N(0, W⁻¹), over all of a mode."""
    filters, weights = np.zeros((2, count, rank, count, rank))
    for row in range(count):
        group = np.searchsorted(prior.lags, row, side="right") - 1
        weights[row, :, row] = prior.precisions[group, :rank, :rank]
        for tap, lag in enumerate(prior.lags[: group + 1]):
            filters[row, :, row - lag] = np.diag(prior.filters[group, tap, :rank])
    return filters.reshape(count * rank, -1), weights.reshape(count * rank, -1)


def plain_draw(sampler, data, mode, prior, tasks, normals, overshoot):
    """Each row's textbook conditional in float64, from the joint density of the whole mode."""
    rank, count = sampler.rank, data.shape[mode]
    stacked = data.indices + sampler.first_rows[:-1]
    design = sampler.table[np.delete(stacked, mode, 1), :rank].astype(float).prod(axis=1)
    trust = sampler.weights[stacked].astype(float).prod(axis=1) ** 2
    filters, weights = innovation_map(prior, count, rank)
    joint = (filters.T @ weights @ filters).reshape(count, rank, count, rank)
    rows, mean, errors = (
        sampler.rows(mode)[:, :rank].astype(float),
        prior.mean[:rank],
        np.zeros(count),
    )
    for row in (row for first, last, _ in tasks for row in range(first, last)):
        own = data.indices[:, mode] == row
        scaled = sampler.precision * trust[own] * design[own].T
        others = np.where(np.arange(count)[:, None] == row, 0, rows) - mean
        linear = scaled @ data.values[own] - np.einsum("abc,bc", joint[row], others)
        curvature = scaled @ design[own] + joint[row, :, row]
        centre = np.linalg.solve(curvature, linear)
        noise = np.linalg.solve(np.linalg.cholesky(curvature).T, normals[row])
        rows[row] = centre + overshoot * (centre - rows[row]) + np.sqrt(1 - overshoot**2) * noise
        errors[row] = trust[own] @ (data.values[own] - design[own] @ rows[row]) ** 2
    own_weights = sampler.weights[sampler.first_rows[mode] :][:count]
    return rows, errors / own_weights**2


@pytest.mark.parametrize(
    ("shape", "rank", "lags", "overshoot"),
    [
        ((9, 200), 1, (), 0.0),
        ((30, 11, 12), 5, (1, 2, 7), 0.0),
        ((14, 20, 15), 17, (1, 3), 0.6),
        ((6, 9, 8, 7), 35, (), 0.6),
        ((12, 3, 1, 4, 3, 5), 16, (2,), 0.0),
    ],
)
def test_rows_follow_their_conditionals(shape, rank, lags, overshoot):
    rng = np.random.default_rng(0)
    data = entries(low_rank(shape, 2, noise=0.5))
    data = data.take((rng.random(len(data)) < 0.6) & (data.indices[:, 0] != 2))
    sampler = Sampler(data, rank, 0, {0: lags}, noise_modes=range(len(shape)))
    sampler.sweep()
    prior = draw_prior(sampler.rows(0), rank, lags, rng)
    tasks = kernels.plan_tasks(sampler.entries[0].starts, max(lags, default=0))
    normals = rng.standard_normal((shape[0], rank), np.float32)
    rows, errors = plain_draw(sampler, data, 0, prior, tasks, normals, overshoot)
    state = sampler.table, rank, sampler.weights, sampler.entries[0], tasks
    found = kernels.draw_rows(*state, prior, sampler.precision, normals, overshoot)
    np.testing.assert_allclose(sampler.rows(0)[:, :rank], rows, atol=2e-3)
    np.testing.assert_allclose(found, errors, rtol=1e-3)
    assert not sampler.table[:, rank:].any()


@pytest.mark.parametrize("reach", [0, 1, 7, 168, 2000])
def test_tasks_that_may_run_together_share_no_innovation(reach):
    starts = np.cumsum([0, *np.random.default_rng(0).zipf(1.5, 1000).clip(max=5000)])
    tasks = kernels.plan_tasks(starts, reach)
    assert sorted(row for first, last, _ in tasks for row in range(first, last)) == [*range(1000)]
    for number, (first, last, awaited) in enumerate(tasks):
        for other_first, other_last, _ in tasks[awaited:number]:
            assert max(first - other_last, other_first - last) >= reach


@pytest.mark.parametrize("lags", [(), (1,)])
def test_hyperparameters_have_their_posterior_means(lags):
    rng, count, rank = np.random.default_rng(0), 40, 3
    rows = kernels.padded(count, rank)
    rows[:, :rank] = rng.normal(size=(count, rank)).cumsum(axis=0) @ rng.random((rank, rank)) / 3
    draws = [draw_prior(rows, rank, lags, rng) for _ in range(1000)]
    mean = rows[:, :rank].mean(axis=0)
    centred = rows[:, :rank] - mean
    if lags:
        slopes = (centred[1:] * centred[:-1]).sum(axis=0) / (centred[:-1] ** 2).sum(axis=0)
        np.testing.assert_allclose(-draws[0].filters[1, 1, :rank], slopes, rtol=0.04)
        centred = centred[1:] + draws[0].filters[1, 1, :rank] * centred[:-1]
    scatter = centred.T @ centred + PRIOR_SCATTER * np.eye(rank)
    if not lags:
        scatter += np.outer(mean, mean) * count / (count + 1)
        means = np.array([draw.mean[:rank] for draw in draws])
        np.testing.assert_allclose(means.mean(axis=0), mean * count / (count + 1), atol=0.02)
        np.testing.assert_allclose(means.var(axis=0) * (count**2 - 1), scatter.diagonal(), rtol=0.2)
    precision = np.mean([draw.precisions[-1, :rank, :rank] for draw in draws], axis=0)
    np.testing.assert_allclose(precision @ scatter / (rank + len(centred)), np.eye(rank), atol=0.06)


def test_threads_change_no_bit_and_the_noise_is_recovered(threads):
    data, tables = entries(low_rank((20, 15, 90), 3, noise=0.1)), []
    for count in (1, 2):
        threads(count)
        sampler = Sampler(data, 20, 0, {2: (1, 5)})
        for _ in range(40):
            sampler.sweep()
        tables.append(sampler.table)
    np.testing.assert_array_equal(*tables)
    assert sampler.precision**-0.5 == pytest.approx(0.1, rel=0.05)


def test_other_ranks_and_orders_compile_nothing():
    from numba.core import event

    Sampler(entries(low_rank((4, 5), 1)), 2, 0, {0: (1,)}).sweep()
    with event.install_recorder("numba:compile") as recorder:
        Sampler(Observations([[0, 1, 2, 0], [1, 0, 0, 1]], [1.0, -1]), 7, 0).grown(50).sweep()
    assert not recorder.buffer


def test_sum_of_products():
    rng, table = np.random.default_rng(0), kernels.padded(20, 37)
    table[:, :37] = rng.normal(size=(20, 37))
    rows = rng.integers(20, size=(5000, 4), dtype=np.int32)
    expected = table[rows].astype(float).prod(axis=1).sum(axis=1)
    np.testing.assert_allclose(kernels.sum_of_products(table, rows), expected, atol=1e-4)
