"""What every model promises."""

import copy
import pickle

import numpy as np
import pytest
import torch

import fasttucker as ft
from tests.cases import SHAPE, random_indices, unit_data

INDICES = random_indices(SHAPE, 50)
NAMES = ["KaBiN", "NeuTucF", "Tucker", "CP", "TGL", "CoSTCo", "NCF", "NeuMF"]


@pytest.fixture(params=NAMES)
def kind(request):
    return getattr(ft, request.param)


def test_call_forms_agree(kind, device):
    model, indices = kind(SHAPE, 3, seed=0).to(device), INDICES.to(device)
    want = model(indices)
    assert want.shape == (50,)
    for arguments in ([indices.int()], indices.int().T, [INDICES.numpy()]):
        torch.testing.assert_close(model(*arguments), want)
    assert model(indices[:0]).shape == (0,)


def test_seeds(kind):
    before = torch.get_rng_state()
    first, again, other = (kind(SHAPE, 3, seed=seed)(INDICES) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    unseeded = []
    with torch.random.fork_rng([]):
        for _ in range(2):
            torch.manual_seed(5)
            unseeded.append(kind(SHAPE, 3)(INDICES))
    assert torch.equal(*unseeded)


def test_copies_predict_the_same(kind):
    model, loaded = kind(SHAPE, 3, seed=0), kind(SHAPE, 3, seed=1)
    loaded(INDICES)
    ft.fit(model, unit_data(), epochs=2, lr=0.02)
    want = model(INDICES)
    loaded.load_state_dict(model.state_dict())
    for other in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(other(INDICES), want)
    torch.testing.assert_close(model.double()(INDICES), want.double(), atol=1e-5, rtol=1e-5)


def test_any_optimiser_and_loss_trains_it(kind):
    model, targets = kind(SHAPE, 3, seed=0), torch.linspace(0.1, 0.4, 50)
    optimizer, losses = torch.optim.RMSprop(model.parameters(), lr=0.003), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.smooth_l1_loss(model(INDICES), targets))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]


def test_fit_learns_a_pattern(kind):
    indices = np.argwhere(np.ones(SHAPE))
    values = 0.1 + 0.8 * np.prod((indices + 5) / (np.array(SHAPE) + 5), axis=1)
    train, valid = ft.Observations(indices, values).split(0.5, 0.5)
    model = kind(SHAPE, 3, seed=0, **({"neighbors": 2} if kind is ft.TGL else {}))
    history = ft.fit(model, train, valid, epochs=25, batch_size=128, lr=0.02)
    # TGL averages over neighbours, which blurs modes as small as these.
    assert min(history.valid_loss) < (0.5 if kind is ft.TGL else 0.1) * values.var()


def test_bad_indices(kind):
    model = kind(SHAPE, 3, seed=0)
    for error, message, arguments in [
        (IndexError, "index -1 .* mode 0", [torch.tensor([[-1, 0, 0]])]),
        (IndexError, "index 11 .* mode 1", [torch.tensor([[0, 11, 0]])]),
        (TypeError, "int32 or int64", [INDICES.float()]),
        (ValueError, r"mode 2 has \(49,\)", [INDICES[:, 0], INDICES[:, 1], INDICES[1:, 2]]),
        (ValueError, "3 index tensors", INDICES.T[:2]),
    ]:
        with pytest.raises(error, match=message):
            model(*arguments)


def test_bad_construction(kind):
    for shape, rank in [((5,), 3), ((5, 0), 3), (SHAPE, 0), (SHAPE, (3, 3))]:
        with pytest.raises(ValueError, match=r"modes|at least 1"):
            kind(shape, rank)


def test_rank_above_a_modes_size_and_three_entries(kind):
    data = ft.Observations([[0, 0, 0], [0, 1, 1], [0, 1, 0]], [0.1, 0.5, 0.9])
    model = kind(data.shape, 3, seed=0)
    ft.fit(model, data, epochs=3)
    assert model(data.indices).isfinite().all()


@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_the_naive_model(name, device):
    results = []
    for library in (ft, ft.reference):
        model = getattr(library, name)(SHAPE, 3, seed=0).to(device)
        predictions = model(INDICES.to(device))
        results.append([predictions, *torch.autograd.grad(predictions.sum(), model.parameters())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "TGL"])
def test_sparse_gradients(name):
    dense, sparse = (getattr(ft, name)(SHAPE, 3, seed=0, sparse=flag) for flag in (False, True))
    for model in (dense, sparse):
        model(INDICES).sum().backward()
    assert all(table.grad.is_sparse for tables in sparse.row_tables() for table in tables)
    for got, want in zip(sparse.parameters(), dense.parameters(), strict=True):
        torch.testing.assert_close(got.grad.to_dense(), want.grad)
