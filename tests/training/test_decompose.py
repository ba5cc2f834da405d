"""`decompose`, on full arrays and on known entries."""

import numpy as np
import pytest
import scipy.sparse
import tensorly
import tensorly.datasets
import torch

import fasttucker as ft
from fasttucker.kernels.cpu.thin_product import thin_product

both_methods = pytest.mark.parametrize("method", ["cp", "tucker"])
full_and_masked = pytest.mark.parametrize("known", [1, 0.5])


def low_rank(method="cp", shape=(12, 15, 20), rank=3, kind="normal", seed=0):
    rng = np.random.default_rng(seed)
    draw = rng.uniform if kind == "positive" else rng.normal
    factors = [draw(size=(size, rank)) for size in shape]
    if kind == "collinear":
        factors = [0.3 * factor + rng.normal(size=(len(factor), 1)) for factor in factors]
    if kind == "decaying":
        factors[0] *= np.logspace(0, -2, rank)
    if method == "cp":
        return tensorly.cp_to_tensor((None, factors))
    return tensorly.tucker_to_tensor((draw(size=[rank] * len(shape)), factors))


def hide(array, known):
    return np.where(np.random.default_rng(1).random(array.shape) < known, array, np.nan)


def noisy(array, level=0.1):
    return array + level * array.std() * np.random.default_rng(2).normal(size=array.shape)


def error_of(model, array):
    scale = np.abs(array).max()
    difference = (model.reconstruct().detach().numpy() - array) / scale
    return np.linalg.norm(difference) / np.linalg.norm(array / scale)


@both_methods
@pytest.mark.parametrize("kind", ["normal", "positive", "collinear", "decaying"])
@pytest.mark.parametrize(
    ("shape", "rank", "known"),
    [
        ((30, 40, 50), 4, 1),
        ((30, 40, 50), 4, 0.2),
        ((40, 30), 3, 1),
        ((40, 30), 3, 0.6),
        ((90, 100), 7, 0.9),
        ((5, 6, 7, 6, 5), 3, 1),
        ((8, 9, 10, 11), 3, 0.4),
    ],
)
def test_an_exact_tensor_is_recovered(method, kind, shape, rank, known):
    array = low_rank(method, shape, rank, kind)
    assert error_of(ft.decompose(hide(array, known), rank, method), array) < 1e-5


@both_methods
@pytest.mark.parametrize("known", [0.01, 0.7], ids=["scarce", "sampled first"])
def test_a_large_exact_tensor_is_recovered(method, known):
    array = low_rank(method, (110, 120, 130))
    assert error_of(ft.decompose(hide(array, known), 3, method), array) < 1e-5


@full_and_masked
def test_nonnegative(known):
    array = low_rank(kind="positive")
    exact, clipped = (
        ft.decompose(hide(x, known), 3, nonnegative=True) for x in (array, array - 0.3)
    )
    assert error_of(exact, array) < 1e-5
    assert error_of(clipped, array - 0.3) < error_of(exact, array - 0.3)
    for model in (exact, clipped, ft.decompose(hide(-array, known), 3, nonnegative=True)):
        assert model.nonnegative
        assert all((factor >= 0).all() for factor in model.factors)


@both_methods
def test_noisy_data_is_fitted_as_well_as_by_tensorly(method):
    array = noisy(low_rank(method, rank=5), 0.3)
    peer = tensorly.decomposition.parafac if method == "cp" else tensorly.decomposition.tucker
    theirs = peer(array, 3 if method == "cp" else [3] * 3).to_tensor()
    error = np.linalg.norm(theirs - array) / np.linalg.norm(array)
    assert error_of(ft.decompose(array, 3, method), array) < 1.002 * error


@both_methods
def test_noise_is_not_carried_into_the_unknown_entries(method):
    array = low_rank(method, (30, 40, 50), kind="positive")
    model = ft.decompose(hide(noisy(array, 0.5), 0.03), 5, method)
    assert error_of(model, array) < 0.5 * array.std() / np.sqrt(np.mean(array**2))


def test_outliers_make_no_unknown_entry_huge():
    array = np.ascontiguousarray(tensorly.datasets.load_kinetic().tensor)  # Its zeros are gaps.
    assert error_of(ft.decompose(hide(array, 0.5), 8), array) < 0.1


@pytest.mark.parametrize("known", [0.35, 0.8])
def test_weak_directions_do_not_fit_the_pattern_of_the_gaps(known):
    array = low_rank("tucker", (40, 50, 60), 5, "positive")
    assert error_of(ft.decompose(hide(array, known), 5, "tucker"), array) < 1e-5


@full_and_masked
def test_cp_goes_into_tensorly(known):
    array = low_rank()
    model = ft.decompose(hide(array, known), 3)
    weights, factors = model.to_tensorly()
    np.testing.assert_allclose(tensorly.cp_to_tensor((weights, factors)), array, atol=1e-4)
    np.testing.assert_allclose([np.linalg.norm(factor, axis=0) for factor in factors], 1)
    assert (np.diff(weights) < 0).all()
    with tensorly.backend_context("pytorch"):
        torch.testing.assert_close(
            tensorly.cp_to_tensor((None, model.factors)), model.reconstruct()
        )


@full_and_masked
def test_tucker_goes_into_tensorly(known):
    array = low_rank("tucker")
    model = ft.decompose(hide(array, known), (3, 4, 3), "tucker")
    core, factors = model.to_tensorly()
    np.testing.assert_allclose(tensorly.tucker_to_tensor((core, factors)), array, atol=1e-3)
    for mode, factor in enumerate(factors):
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-9)
        singular = np.linalg.svd(tensorly.unfold(array, mode), compute_uv=False)[: factor.shape[1]]
        norms = np.linalg.norm(tensorly.unfold(core, mode), axis=1)
        np.testing.assert_allclose(norms, singular, atol=1e-2)
    with tensorly.backend_context("pytorch"):
        whole = tensorly.tucker_to_tensor((model.core, model.factors))
        torch.testing.assert_close(whole, model.reconstruct())


@both_methods
@full_and_masked
def test_every_form_of_the_data_gives_the_same_model(method, known):
    array = hide(noisy(low_rank(method)), known)
    before = array.copy()
    is_known = ~np.isnan(array)
    want = ft.decompose(array, 3, method).reconstruct()
    for data in (
        np.asfortranarray(array),
        np.ma.masked_array(np.nan_to_num(array), ~is_known),
        torch.tensor(array, requires_grad=True),
        array.tolist(),
        ft.Observations(np.argwhere(is_known), array[is_known], array.shape),
    ):
        torch.testing.assert_close(ft.decompose(data, 3, method).reconstruct(), want)
    single = ft.decompose(array.astype(np.float32), 3, method).reconstruct()
    torch.testing.assert_close(single, want.float(), atol=1e-2, rtol=0)
    np.testing.assert_array_equal(array, before)


@both_methods
@full_and_masked
@pytest.mark.parametrize("scale", [1e-200, 1e-9, 1e9, 1e200])
def test_any_units(method, known, scale):
    array = scale * low_rank(method)
    assert error_of(ft.decompose(hide(array, known), 3, method), array) < 1e-5


@both_methods
@full_and_masked
@pytest.mark.parametrize("value", [0, -7])
@pytest.mark.parametrize("shape", [(6, 7, 8), (1, 2, 30), (1, 1)])
def test_equal_values_and_a_rank_above_the_sizes(method, known, value, shape):
    data = hide(np.full(shape, value), known)
    data.flat[0] = value
    whole = ft.decompose(data, 4, method).reconstruct().detach()
    assert whole.isfinite().all()
    np.testing.assert_allclose(whole[~np.isnan(data)], value, atol=1e-3)


@both_methods
def test_a_row_without_entries_is_the_mean_row(method):
    array = low_rank(method)
    data = hide(array, 0.6)
    data[:, 4] = np.nan
    array[:, 4] = np.delete(array, 4, 1).mean(1)
    assert error_of(ft.decompose(data, 3, method), array) < 1e-5


@both_methods
def test_three_entries_of_a_huge_tensor(method):
    data = ft.Observations([[0, 0, 0], [5, 1, 99_999], [5, 7, 0]], [1.0, 2.0, 4.0], (10**5,) * 3)
    assert ft.decompose(data, 3, method).reconstruct(5, 7).isfinite().all()


@both_methods
@full_and_masked
def test_the_same_bits_on_any_thread_count(threads, method, known):
    data = hide(noisy(low_rank(method, (70, 60, 50))), known)
    states = []
    for count in (1, 2):
        threads(count)
        states.append(ft.decompose(data, 3, method).state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


@both_methods
def test_the_model_trains_on(method):
    array = low_rank(method)
    with torch.inference_mode():
        model = ft.decompose(array, 3, method)
    data = ft.Observations(np.argwhere(np.ones(array.shape)), array.ravel())
    assert ft.fit(model, data, epochs=1, lr=1e-9).train_loss[0] < 1e-9


def test_bad_arguments():
    array = low_rank()
    infinite = array.copy()
    infinite[1, 2, 3] = np.inf
    for error, message, arguments in [
        (ValueError, r"\(1, 2, 3\) is infinite", (infinite, 3)),
        (ValueError, "no known value", (array * np.nan, 3)),
        (ValueError, "2 to 6 modes", (array[0, 0], 3)),
        (ValueError, "at least 1", (array[:0], 3)),
        (ValueError, "at least 1", (array, 0)),
        (TypeError, "whole numbers", (array, 0.5)),
        (ValueError, "one rank", (array, (2, 3, 4))),
        (ValueError, "3 modes", (array, (2, 3), "tucker")),
        (ValueError, "cp, tucker", (array, 3, "parafac")),
        (ValueError, "nonnegative", (array, 3, "tucker", True)),
        (TypeError, "real numbers", (array * 1j, 3)),
        (TypeError, "Observations", (scipy.sparse.eye(3), 3)),
        (TypeError, "Observations", (torch.eye(3).to_sparse(), 3)),
    ]:
        with pytest.raises(error, match=message):
            ft.decompose(*arguments)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 37), (37, 1001)),
        ((70, 21), (9, 21, 203)),
        ((83, 1030), (1030, 11)),
        ((1, 1), (1, 40_000)),
    ],
)
def test_thin_products(left, right):
    left, right = map(np.random.default_rng(0).standard_normal, (left, right))
    np.testing.assert_allclose(thin_product(left, right), left @ right, atol=1e-11)
