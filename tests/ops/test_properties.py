"""Seeded random shapes, ranks, strides and dtypes. FASTTUCKER_PROPERTY_CASES asks for more."""

import os

import numpy as np
import pytest
import torch

import fasttucker as ft
from tests.cases import normal, random_indices, unit_data
from tests.ops.test_graphs import check_propagation
from tests.ops.test_scores import check, tensors_for
from tests.processes import output_of, start
from tests.training import test_steps

# A new order or dtype is a compilation, so a case tries several shapes.
cases = pytest.mark.parametrize("seed", range(int(os.environ.get("FASTTUCKER_PROPERTY_CASES", 1))))


def draw_dtype(rng):
    return [torch.float32, torch.float64, torch.bfloat16][rng.choice(3, p=[0.5, 0.4, 0.1])]


def draw_size(rng, largest):
    return int(np.exp(rng.uniform(0, np.log(largest + 1))))


def restrided(tensor, rng):
    if rng.random() < 0.3:
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    return torch.stack([tensor, tensor], -1)[..., 1] if rng.random() < 0.4 else tensor


@cases
@pytest.mark.parametrize("op", ["tucker", "cp"])
def test_scores(op, seed):
    rng = np.random.default_rng([seed, op == "cp"])
    order, dtype = int(rng.choice([2, 3, 3, 4, 5, 6])), draw_dtype(rng)
    ranks = [draw_size(rng, 20_000 ** (1 / order)) for _ in range(order)]
    ranks = [draw_size(rng, 200)] * order if op == "cp" else ranks
    sizes = [draw_size(rng, 400) for _ in ranks]
    for trial in range(6):
        count = draw_size(rng, 2500)
        shape, indices = [count] * order, None
        if trial < 5:
            shape = [size + int(rng.integers(2)) for size in sizes]
            indices = random_indices(shape, count, trial)
            indices = restrided(indices.int() if trial % 2 else indices, rng)
        check(op, [restrided(x, rng) for x in tensors_for(op, shape, ranks, dtype)], indices, "cpu")


@cases
def test_graphs(seed):
    rng = np.random.default_rng(seed)
    dtype, width, outputs = draw_dtype(rng), draw_size(rng, 90), draw_size(rng, 90)
    for trial in range(6):
        rows, k = 1 + draw_size(rng, 300), draw_size(rng, 30)
        x = restrided(normal(rows, width + 1, seed=trial, dtype=dtype), rng)
        graph, unit = ft.ops.knn_graph(x, k), torch.nn.functional.normalize(x.double())
        similarities = [
            (unit @ unit.T).gather(1, each.neighbors)
            for each in (graph, ft.reference.knn_graph(x, k))
        ]
        torch.testing.assert_close(*similarities, atol=1e-5, rtol=0)
        tensors = normal(rows, width, dtype=dtype), normal(width, outputs, seed=1, dtype=dtype)
        relu = (
            trial % 2 and dtype != torch.bfloat16
        )  # Rounding would flip which outputs are active.
        check_propagation(graph, [restrided(tensor, rng) for tensor in tensors], relu, "cpu")


@cases
@pytest.mark.parametrize("name", ["KaBiN", "CP"])
def test_fused_steps(name, seed):
    rng = np.random.default_rng(seed)
    for _ in range(5):
        data = unit_data([draw_size(rng, 3000) for _ in range(3)], draw_size(rng, 30_000), seed)
        options = (
            {"sparse": True} if rng.random() < 0.4 else {"smoothness": {rng.integers(3): 1e-3}}
        )
        batch_size = max(1, len(data) // draw_size(rng, 6))
        test_steps.check(name, data=data, batch_size=batch_size, lr=0.01, **options)


def test_under_bounds_checks_on_a_cpu_without_wide_vectors():
    code = """
        import numpy as np, pytest
        from numba import types
        from fasttucker.kernels.cpu.runtime import jit
        from fasttucker.kernels.cpu.runtime import memory
        from fasttucker.kernels.cpu.runtime import simd
        from tests.ops import test_properties as properties

        @jit.kernel
        def read_past_the_end(values):
            return simd.total(simd.load(memory.span(values, types.float64), 1, 3))

        with pytest.raises(IndexError):
            read_past_the_end(np.zeros(3))
        properties.test_scores("tucker", 1)
        properties.test_scores("cp", 1)
        properties.test_graphs(1)
        properties.test_fused_steps("KaBiN", 1)
        print(simd.VECTOR_BYTES)
    """
    assert output_of(start(code, NUMBA_BOUNDSCHECK="1", NUMBA_CPU_NAME="generic")) == "16"
