"""The library inside other people's programs."""

import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fasttucker as ft
from tests.cases import SHAPE, random_indices, unit_data
from tests.processes import output_of, start

LARGE = (900, 12, 300)


def fit_and_predict(seed):
    """Large enough to use threads throughout."""
    model, data = ft.KaBiN(LARGE, 3, seed=seed), unit_data(LARGE, 40_000)
    ft.fit(model, data, data, epochs=2, batch_size=8192)
    graph = ft.ops.knn_graph(model.factors[0], 3)
    return model(data.indices).detach().numpy(), graph.neighbors.numpy()


def test_several_python_threads(threads):
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit_and_predict, range(4)))
    np.testing.assert_equal(together, [fit_and_predict(seed) for seed in range(4)])


def test_thread_count_and_random_state_are_left_alone(threads):
    threads(3)
    before = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    fit_and_predict(0)
    ft.fit(ft.NCF(SHAPE, 3, seed=0), unit_data(), epochs=1)
    after = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    np.testing.assert_equal(after, before)
    assert torch.get_num_threads() == 3


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_one_torch_thread_means_no_other():
    code = """
        import os, torch
        torch.set_num_threads(1)
        import scipy.linalg  # Numba loads it, and its BLAS starts threads.
        from tests.test_manners import fit_and_predict
        counts = [len(os.listdir("/proc/self/task"))]
        for threads in (1, 2):
            torch.set_num_threads(threads)
            fit_and_predict(0)
            counts.append(len(os.listdir("/proc/self/task")))
        print(counts[0] == counts[1] < counts[2])
    """
    assert output_of(start(code)) == "True"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:This DataLoader")
@pytest.mark.parametrize(
    "method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()})
)
def test_data_loader_workers(threads, method):
    threads(2)
    model = ft.KaBiN(LARGE, 3, seed=0).requires_grad_(False)
    batches = [random_indices(LARGE, 30_000, seed) for seed in range(2)]
    want = [model(batch) for batch in batches]
    loader = torch.utils.data.DataLoader(
        batches, None, collate_fn=model, num_workers=1, multiprocessing_context=method, timeout=300
    )
    torch.testing.assert_close(list(loader), want, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_use_threads(threads):
    threads(2)
    factors, indices = (
        list(ft.CP(LARGE, 3).requires_grad_(False).factors),
        random_indices(LARGE, 90_000),
    )
    want = ft.ops.cp_dot(factors, indices).numpy()

    def child():
        np.testing.assert_equal(ft.ops.cp_dot(factors, indices).numpy(), want)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
