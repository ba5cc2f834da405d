"""`reconstruct` gives what NumPy's indexing would take from the whole tensor."""

import numpy as np
import pytest
import torch

import fasttucker as ft
from tests.cases import SHAPE

BUILDERS = {
    "KaBiN": lambda shape: ft.KaBiN(shape, [3, 2, 5, 1][: len(shape)], seed=0),
    "Tucker": lambda shape: ft.Tucker(shape, 3, bias=True, seed=0),
    "CP": lambda shape: ft.CP(shape, 3, biases=True, nonnegative=True, seed=0),
    "TGL": lambda shape: ft.TGL(shape, 3, neighbors=2, seed=0),
    "NCF": lambda shape: ft.NCF(shape, 3, seed=0),
}


def entry_by_entry(model):
    return model(np.argwhere(np.ones(model.shape))).view(model.shape)


@pytest.mark.parametrize("name", BUILDERS)
def test_values_and_gradients(name, monkeypatch):
    monkeypatch.setattr("fasttucker.models.reconstruction._CHUNK", 30)
    model = BUILDERS[name](SHAPE).double()
    for param in model.parameters():
        param.detach().sub_(0.1)
    results = [
        [whole, *torch.autograd.grad(whole.square().sum(), model.parameters())]
        for whole in (model.reconstruct(), entry_by_entry(model))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["KaBiN", "CP"])
def test_keys_follow_numpy(name):
    model = BUILDERS[name]((4, 5, 6, 4))
    whole = model.reconstruct().detach().numpy()
    rng = np.random.default_rng(0)
    keys = [2, -1, 4, None, ..., slice(None), slice(1, 3), slice(None, None, -2), slice(2, 2)]
    keys += [[], [3], [0, -2], [[1], [0], [1]], np.arange(4) > 1, np.eye(4, 5, dtype=bool)]
    for _ in range(600):
        key = tuple(keys[at] for at in rng.integers(len(keys), size=rng.integers(6)))
        try:
            want = whole[key]
        except IndexError:
            with pytest.raises(IndexError):
                model.reconstruct(*key)
        else:
            np.testing.assert_allclose(model.reconstruct(*key).detach(), want, 1e-5, strict=True)


def test_a_slice_of_a_tensor_that_cannot_fit():
    model = ft.CP((10**5,) * 4, 3, seed=0)
    with pytest.raises(ValueError, match="ask for a slice"):
        model.reconstruct()
    with pytest.raises(IndexError, match=r"index 100000 .* mode 1"):
        model.reconstruct(0, 10**5)
    fibre = model.reconstruct(np.s_[3, :, 5, -1])
    torch.testing.assert_close(fibre, model(3, torch.arange(10**5), 5, 10**5 - 1))
