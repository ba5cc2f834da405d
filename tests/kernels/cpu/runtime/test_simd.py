import numpy as np
import pytest

from fasttucker.kernels.cpu.runtime import simd
from fasttucker.kernels.cpu.runtime.jit import kernel


@kernel
def exp_and_log(values, exponentials, logarithms):
    for at in range(0, values.size, 8):
        simd.store(exponentials, at, simd.exp(simd.load(values, at, 8)))
        simd.store(logarithms, at, simd.log(simd.load(exponentials, at, 8)))


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 86), (np.float64, 700)])
def test_exp_and_log_are_accurate_and_keep_nan(dtype, limit):
    values = np.array([-np.inf, np.inf, np.nan, *np.linspace(-limit, limit, 3997)], dtype)
    exponentials, logarithms = np.empty((2, len(values)), dtype)
    exp_and_log(values, exponentials, logarithms)
    tolerance = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose(exponentials[2:], np.exp(values[2:]), rtol=tolerance)
    np.testing.assert_allclose(logarithms, np.log(exponentials), rtol=tolerance, atol=tolerance)
    assert 0 < exponentials[0] < 1e-37
    assert 1e37 < exponentials[1] < np.inf
