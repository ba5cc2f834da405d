"""The Triton kernel of NCF, NeuMF and CoSTCo, against their own torch modules."""

import pytest
import torch

import fasttucker as ft
from fasttucker.kernels.gpu import network
from tests.cases import SHAPE, assert_matches_reference, random_indices
from tests.models.test_network import as_function, ran_on_kernels, stirred


def functions_and_parameters(name, shape, rank, count, device):
    indices = random_indices(shape, count)
    fused = getattr(ft, name)(shape, rank, seed=0)
    naive = getattr(ft.reference, name)(shape, rank, seed=0)
    return as_function(fused, indices.to(device)), as_function(naive, indices), stirred(fused)


@pytest.mark.parametrize(
    ("name", "shape", "rank"),
    [
        ("NCF", SHAPE, (2, 17, 5)),
        ("NCF", (9, 4), 40),
        ("NeuMF", SHAPE, 16),
        ("NeuMF", (3, 4, 5, 2, 9), 7),
        ("CoSTCo", SHAPE, 16),
        ("CoSTCo", (9, 4), 19),
        ("CoSTCo", (3, 4, 5, 2), 1),
    ],
)
def test_values_and_gradients(device, monkeypatch, launches, name, shape, rank):
    monkeypatch.setattr(network, "MOST_PROGRAMS", 2)
    assert_matches_reference(*functions_and_parameters(name, shape, rank, 40, device), device)
    assert launches == ["network"] * 2


@pytest.mark.parametrize("name", ["NCF", "NeuMF", "CoSTCo"])
def test_gradcheck(device, name):
    fused, _, params = functions_and_parameters(name, (3, 4), 2, 9, device)
    params = [param.to(device, torch.float64).requires_grad_() for param in params]
    assert ran_on_kernels(fused(*params))
    assert torch.autograd.gradcheck(fused, params, fast_mode=True, nondet_tol=1e-12)


def test_layers_too_wide_for_the_kernel_run_as_modules(device):
    model = ft.CoSTCo(SHAPE, 65, seed=0).to(device)
    assert not ran_on_kernels(model(random_indices(SHAPE, 5).to(device)))
