"""No call corrupts memory. FASTTUCKER_PROPERTY_CASES asks for more calls."""

import os
import random

import pytest
import torch

import fasttucker as ft
from tests.cases import SHAPE, factors_for, normal, random_indices
from tests.ops.fuzz import odd_tensors, without_storage
from tests.processes import output_of, start

FACTORS = factors_for(SHAPE, (3, 3, 3))
INDICES = random_indices(SHAPE, 9)


def test_odd_tensors():
    count = 1100 * int(os.environ.get("FASTTUCKER_PROPERTY_CASES", 1))
    output = output_of(start(f"from tests.ops import fuzz; fuzz.run(range({count}))"))
    assert output.split()[-1] == str(count - 1)


def test_odd_tensors_on_each_back_end(device):
    for seed in range(12):
        odd_tensors(random.Random(seed), device)


def test_a_vanishing_gradient(device):
    """The derivative of sgn is a ZeroTensor, whose address is 0."""
    core, *factors = (x.to(device).clone().requires_grad_() for x in (normal(3, 3, 3), *FACTORS))
    for result in (
        ft.ops.cp_dot(factors, INDICES.to(device)),
        ft.ops.tucker_dot(factors, core, INDICES.to(device)),
        ft.ops.gcn_propagate(ft.ops.knn_graph(factors[0], 2), factors[0]),
    ):
        assert not torch.autograd.grad(result.sgn().sum(), factors[0])[0].any()


def test_registered_ops_check_their_arguments():
    ft.ops.cp_dot(FACTORS, INDICES)
    ops = torch.ops.fasttucker
    for call in (
        ops.cp_dot,
        lambda factors, indices: ops.fused("cp_dot", [indices], factors, False),
    ):
        torch.testing.assert_close(call(FACTORS, INDICES), ft.reference.cp_dot(FACTORS, INDICES))
        with pytest.raises(TypeError, match="int32 or int64"):
            call(FACTORS, INDICES.short())
        with pytest.raises(TypeError, match="one dtype"):
            call([FACTORS[0].double(), *FACTORS[1:]], INDICES)
        with pytest.raises(ValueError, match="bytes of storage"):
            call([without_storage(FACTORS[0]), *FACTORS[1:]], INDICES)


def test_a_damaged_graph_is_refused():
    graph = ft.ops.Graph.from_edges(torch.tensor([[0], [1]]), 7)
    ft.ops.gcn_propagate(graph, FACTORS[0])
    graph.matrix.columns[0] = 10**6
    with pytest.raises(IndexError, match="out of range"):
        ft.ops.gcn_propagate(graph, FACTORS[0])


def test_a_graph_can_be_built_inside_a_transform():
    def total(ops, h):
        return ops.gcn_propagate(ops.knn_graph(h, 2), h).square().sum()

    grads = [torch.func.grad(total, 1)(ops, FACTORS[0]) for ops in (ft.ops, ft.reference)]
    torch.testing.assert_close(*grads)
