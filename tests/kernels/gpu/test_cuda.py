"""What only a GPU can show: contention, memory, synchronisation and the device assertion."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fasttucker as ft
from bench.baselines import blocked_neighbors, contracted_tucker_dot
from tests.cases import normal, random_indices, unit_data, value_and_grads
from tests.ops.test_scores import bound, tensors_for
from tests.training.test_steps import check as check_steps

pytestmark = [
    pytest.mark.parametrize("backend", ["cuda"], indirect=True),
    pytest.mark.usefixtures("backend"),
]
TAXI = (30, 30, 1464)


@pytest.mark.parametrize("rank", [5, 16, 32])
def test_heavy_contention(rank):
    indices = random_indices(TAXI, 200_000).cuda()
    tensors = [x.cuda() for x in tensors_for("tucker", TAXI, (rank,) * 3)]

    def contracted(*tensors):
        picks = indices.to(tensors[0].device)
        return contracted_tucker_dot(tensors[:3], tensors[3], picks, tensors[4])

    want = value_and_grads(contracted, tensors, "cuda", torch.float64)
    for got, exact in zip(
        value_and_grads(bound("tucker", indices), tensors, "cuda"), want, strict=True
    ):
        assert (got - exact).abs().max() < 2e-5 * exact.abs().max()


def test_no_buffer_grows_with_the_core_and_nothing_synchronises():
    indices = random_indices(TAXI, 10**6).cuda()
    tensors = [x.cuda().requires_grad_() for x in tensors_for("tucker", TAXI, (16,) * 3)]
    bound("tucker", indices)(*tensors).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        bound("tucker", indices)(*tensors).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    # The sort takes about 30 bytes an entry. One slice for each entry would take 1,024.
    assert torch.cuda.max_memory_allocated() - before < 64e6


def test_an_index_out_of_range_asserts():
    """In its own process, because an assertion ends the CUDA context."""
    program = """
import torch, fasttucker as ft
ft.ops.cp_dot([torch.ones(4, 3).cuda()] * 2, torch.tensor([[0, 4]]).cuda()).item()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert "index is out of range" in result.stdout + result.stderr


def fitted(seed=0, **options):
    model = ft.KaBiN(TAXI, 5, seed=0).cuda()
    history = ft.fit(model, unit_data(TAXI, 20_000), epochs=4, seed=seed, **options)
    return history.train_loss, model.state_dict()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.usefixtures("deterministic")
def test_a_deterministic_fit_repeats_bit_for_bit(sparse):
    torch.testing.assert_close(fitted(sparse=sparse), fitted(sparse=sparse), atol=0, rtol=0)


def test_fits_in_two_threads():
    alone = [fitted(seed)[0] for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        together = [losses for losses, _ in pool.map(fitted, (0, 1))]
    np.testing.assert_allclose(together, alone, rtol=1e-4)


def test_a_fit_on_a_side_stream():
    want = fitted()[0]
    with torch.cuda.stream(torch.cuda.Stream()):
        np.testing.assert_allclose(fitted()[0], want, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    check_steps("KaBiN", "cuda:1", epochs=3)


def test_neighbors_of_many_rows():
    x = normal(20_000, 16).cuda()
    unit = torch.nn.functional.normalize(x.double())
    found = ft.ops.knn_graph(x, 10).neighbors, blocked_neighbors(x.double(), 10)
    similarities = [(unit[lists] * unit[:, None]).sum(2) for lists in found]
    torch.testing.assert_close(*similarities, atol=1e-6, rtol=0)


def test_completer():
    data = unit_data(TAXI, 5000)
    completers = [
        ft.Completer("kabin", device=name, epochs=5).fit(data) for name in ("cuda", "cpu")
    ]
    np.testing.assert_allclose(*(c.score(data)["rmse"] for c in completers), rtol=0.05)
