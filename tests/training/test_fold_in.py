"""Growing a model, and fitting its new rows alone."""

import copy

import numpy as np
import pytest
import torch

import fasttucker as ft
from fasttucker.training.prediction import predict
from fasttucker.training.row_priors import Chain

OLD, NEW = (30, 12, 40), (33, 12, 44)
CELLS = np.argwhere(np.ones(NEW))
IS_NEW = (CELLS >= OLD).any(1)
MODELS = {
    "kabin": lambda shape: ft.KaBiN(shape, 3, seed=0),
    "sparse": lambda shape: ft.CP(shape, 3, biases=True, nonnegative=True, sparse=True, seed=0),
    "tgl": lambda shape: ft.TGL(shape, 3, neighbors=12, seed=0),
    "ncf": lambda shape: ft.NCF(shape, 3, seed=0),
    "neumf": lambda shape: ft.NeuMF(shape, 3, seed=0),
    "costco": lambda shape: ft.CoSTCo(shape, 3, seed=0),
}


def planted(build):
    """A model, and the values in all cells of the same model with more rows of the same kind."""
    model = build(OLD)
    larger = copy.deepcopy(model)
    for mode in (0, 2):
        added = larger.grow(mode, NEW[mode] - OLD[mode])
        for table in larger.row_tables()[mode]:
            table.detach()[added] = table.detach()[: len(added)].clone()
    return model, predict(larger, CELLS).numpy()


def error(model, values, chosen):
    return np.sqrt(np.mean((predict(model, CELLS[chosen]).cpu().numpy() - values[chosen]) ** 2))


def some(share, seed=0):
    return IS_NEW & (np.random.default_rng(seed).random(len(CELLS)) < share)


def grown(model):
    model = copy.deepcopy(model)
    model.grow(0, 3), model.grow(-1, 4)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_new_rows_in_two_modes_are_recovered_and_nothing_else_moves(name):
    model, values = planted(MODELS[name])
    before, seen = copy.deepcopy(model), some(0.3)
    ft.fold_in(model, ft.Observations(CELLS[seen], values[seen], NEW))
    unseen = IS_NEW & ~seen
    assert error(model, values, unseen) < 0.2 * error(grown(before), values, unseen)
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        assert torch.equal(old, new[: len(old)])
    torch.testing.assert_close(predict(model, CELLS[~IS_NEW]), predict(before, CELLS[~IS_NEW]))
    MODELS[name](NEW).load_state_dict(model.state_dict())


def test_named_rows_on_each_back_end(device):
    model, cells = MODELS["kabin"](OLD).to(device), np.argwhere(np.ones((10, 6, 2))) * [1, 1, 5]
    values, before = predict(model, cells), model.factors[2].detach().clone()
    model.factors[2].detach()[5] = 0
    start = (predict(model, cells) - values).norm()
    ft.fold_in(model, ft.Observations(cells, values, OLD), {2: [5]})
    assert (predict(model, cells) - values).norm() < 0.05 * start
    assert (model.factors[2] != before).any(1).nonzero().tolist() == [[5]]


def test_one_noisy_entry_moves_a_row_only_part_of_the_way():
    model, cell = grown(ft.CP(OLD, 3, seed=0)), np.array([[30, 0, 0]])
    start, moves = predict(model, cell).item(), []
    for noise in (1e-4, 0.1, 10):
        other = copy.deepcopy(model)
        ft.fold_in(other, ft.Observations(cell, [start + 0.5], NEW), {0: [30]}, noise=noise)
        moves.append((predict(other, cell).item() - start) / 0.5)
    assert 1 > moves[0] > 0.95 > moves[1] > 0.1 > moves[2] > 0


@pytest.mark.parametrize(
    "options", [{"loss": "mae"}, {"loss": "cauchy", "loss_scale": 0.1}, {"weights": None}]
)
def test_outliers_yield_to_a_robust_loss_or_to_weights(options):
    (model, values), seen = planted(lambda shape: ft.CP(shape, 3, seed=0)), some(0.5)
    wrong = np.arange(seen.sum()) % 10 == 0
    data, plain = ft.Observations(CELLS[seen], values[seen] + 5 * wrong, NEW), copy.deepcopy(model)
    ft.fold_in(plain, data)
    ft.fold_in(model, data, **({"weights": ~wrong} if "weights" in options else options))
    assert error(model, values, IS_NEW) < 0.15 * error(plain, values, IS_NEW)


@pytest.mark.parametrize("loss", ["poisson", "logistic"])
def test_counts_and_yes_or_no(loss):
    model, rng = ft.CP(OLD, 3, seed=0), np.random.default_rng(0)
    model.factors[1].detach().mul_(3).sub_(2 * (loss == "logistic"))
    model, values = planted(lambda _: model)
    drawn = rng.poisson(values) if loss == "poisson" else rng.logistic(values) > 0
    start = error(grown(model), values, IS_NEW)
    ft.fold_in(model, ft.Observations(CELLS[IS_NEW], drawn[IS_NEW] * 1.0, NEW), loss=loss)
    assert error(model, values, IS_NEW) < 0.6 * start


def test_ordered_rows_lean_on_their_neighbours():
    """Each row of a smooth mode gets one entry or none, for three unknowns."""
    model, rng = ft.CP((30, 12, 400), 3, seed=0), np.random.default_rng(0)
    waves = 1 + np.sin(np.arange(400)[:, None] / [9, 14, 23]) / 2
    model.factors[2].detach().copy_(torch.tensor(waves))
    rows = np.r_[:20, 200:230, 380:400]
    cells = np.c_[rng.integers(30, size=70), rng.integers(12, size=70), rows][rows % 5 > 0]
    data, errors = ft.Observations(cells, predict(model, cells), model.shape), []
    for ordered in ((), (2,)):
        model.factors[2].detach()[rows] = 1
        ft.fold_in(model, data, {2: rows}, noise=1e-4, ordered=ordered)
        errors.append(np.abs(model.factors[2].detach().numpy() - waves)[rows].mean())
    assert errors[1] < 0.3 * errors[0]


def test_a_chains_step_reaches_the_least_cost():
    rng, numbers = np.random.default_rng(0), np.array([0, 1, 2, 5, 8, 9])
    walk = rng.normal(size=(50, 2)).cumsum(0)
    pairs = np.hstack([walk[:-1], walk[1:]])
    chain = Chain(numbers, 10, walk[numbers - 1], walk[numbers + 1], pairs)
    rows = rng.normal(size=(6, 2))
    rows -= chain.step(np.zeros((6, 2, 2)), chain.pull(rows))[0]
    for nudge in np.eye(12).reshape(12, 6, 2):
        up, down, least = (chain.cost(rows + sign * nudge).sum() for sign in (1, -1, 0))
        assert least < up == pytest.approx(down)


def test_a_grown_model_trains_on():
    model = ft.TGL((3, 12, 40), 3, seed=0)
    model.factors[1].requires_grad_(False)
    assert (model.grow(0, 27), model.grow(1, 0), model.shape) == (range(3, 30), range(12, 12), OLD)
    assert [factor.requires_grad for factor in model.factors] == [True, False, True]
    model.rebuild_graphs()
    assert model.neighbor_lists(0).shape == (30, 10)
    model(CELLS[~IS_NEW]).sum().backward()
    assert model.factors[0].grad.any(1).all()


def test_bad_arguments_change_nothing():
    model, data = ft.CP(OLD, 3), ft.Observations(CELLS[IS_NEW], np.ones(IS_NEW.sum()), NEW)
    inside = ft.Observations(CELLS[:1], [1.0], OLD)
    for kind, message, call in [
        (IndexError, "mode 0", lambda: ft.fold_in(model, data, {0: [1]})),
        (IndexError, "grow", lambda: ft.fold_in(model, inside, {0: [30]})),
        (TypeError, "whole numbers", lambda: ft.fold_in(model, inside, {0: [0.5]})),
        (ValueError, "mode 3", lambda: ft.fold_in(model, inside, {3: [0]})),
        (ValueError, "noise", lambda: ft.fold_in(model, data, noise=-1)),
        (ValueError, "weights", lambda: ft.fold_in(model, data, weights=[1])),
        (ValueError, "rows", lambda: model.grow(0, -1)),
        (ValueError, "mode", lambda: model.grow(3, 1)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert model.shape == OLD
