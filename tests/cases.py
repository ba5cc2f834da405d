"""Seeded inputs and comparisons for the op, model and training tests.

Every distinct set of ranks is a compilation, so tests reuse a few.
"""

import numpy as np
import torch

import fasttucker as ft

SHAPE = (7, 11, 40)


def random_indices(shape, count, seed=0):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(np.stack([rng.integers(size, size=count) for size in shape], 1))


def normal(*size, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, generator=generator, dtype=torch.float64).to(dtype)


def factors_for(shape, ranks, dtype=torch.float32):
    sizes = enumerate(zip(shape, ranks, strict=True))
    return [normal(*size, seed=10 + mode, dtype=dtype) for mode, size in sizes]


def unit_data(shape=SHAPE, count=600, seed=0):
    """Distinct coordinates with values in (0, 1)."""
    values = np.random.default_rng(seed).uniform(0.05, 0.95, count)
    return ft.Observations(random_indices(shape, count, seed), values, shape)


def value_and_grads(function, tensors, device="cpu", dtype=None):
    leaves = [x.detach().to(device, dtype).requires_grad_() for x in tensors]
    value = function(*leaves)
    upstream = normal(*value.shape, seed=99, dtype=torch.bfloat16).to(value)
    return [
        x.cpu().double() for x in (value.detach(), *torch.autograd.grad(value, leaves, upstream))
    ]


def assert_matches_reference(fused, naive, tensors, device):
    """Against float64, the kernel may err about twice as much as torch at the same precision."""
    exact = value_and_grads(naive, tensors, dtype=torch.float64)
    plain, actual = value_and_grads(naive, tensors), value_and_grads(fused, tensors, device)
    epsilon = torch.finfo(tensors[0].dtype).eps
    for want, yardstick, got in zip(exact, plain, actual, strict=True):
        assert got.shape == want.shape
        if want.numel():
            rounding = (24 if epsilon < 1e-4 else 1) * epsilon * want.abs().max().clamp(min=1)
            assert (got - want).abs().max() <= 2 * (yardstick - want).abs().max() + rounding
