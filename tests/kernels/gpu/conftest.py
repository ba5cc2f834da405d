import importlib.util

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["*.py"]


@pytest.fixture(params=["interpreter", "cuda"])
def backend(backend):
    """The tests in this folder are for the Triton kernels alone."""
    return backend


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched from Python so far."""
    from triton.runtime.jit import KernelInterface

    names, original = [], KernelInterface.__getitem__

    def noting(kernel, grid):
        names.append(kernel.fn.__name__)
        return original(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", noting)
    return names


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
