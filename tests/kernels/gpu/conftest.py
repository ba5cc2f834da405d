import importlib.util

import pytest
import torch

from bench.gpu.designs import DESIGN_FOR, forced

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


@pytest.fixture(params=["interpreter", "cuda"])
def backend(backend):
    """The tests in this folder are for the Triton kernels alone."""
    return backend


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched or recorded from Python so far."""
    from fasttucker.kernels.gpu import launch

    names = []
    original = launch._runner

    def noting(kernel, *arguments):
        names.append(kernel.fn.__name__.strip("_").removesuffix("_kernel"))
        return original(kernel, *arguments)

    monkeypatch.setattr(launch, "_runner", noting)
    return names


@pytest.fixture(params=["unrolled", "scalar", "grouped", "dense"])
def design(request, monkeypatch):
    """Has one of the Tucker designs serve whatever sizes come."""
    monkeypatch.setattr(DESIGN_FOR, forced(request.param))
    return request.param


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def allow_tf32():
    """Call it to allow tf32 as users do, until the test ends."""
    yield lambda: torch.set_float32_matmul_precision("high")
    torch.set_float32_matmul_precision("highest")
