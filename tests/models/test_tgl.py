import torch

import fasttucker as ft
from tests.cases import SHAPE, random_indices, unit_data


def test_fit_starts_from_plain_cp_once():
    data, model, plain = unit_data(), ft.TGL(SHAPE, 3, seed=0), ft.CP(SHAPE, 3, seed=0)
    ft.fit(plain, data, epochs=3, lr=0.05)
    by_hand = ft.TGL(SHAPE, 3, seed=1)
    by_hand.factors.load_state_dict(plain.factors.state_dict())
    by_hand.started.fill_(True)
    for each in (model, by_hand):
        ft.fit(each, data, epochs=3, lr=0.05)
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), atol=0, rtol=0)


def test_the_graph_follows_the_neighbor_lists():
    model, naive = ft.TGL(SHAPE, 3, 2, seed=0), ft.reference.TGL(SHAPE, 3, 2, seed=0)
    indices = random_indices(SHAPE, 30)
    with torch.inference_mode():
        before = model(indices)
    model(indices).sum().backward()
    for each in (model, naive):
        each.neighbor_lists(2).add_(1).remainder_(SHAPE[2])
    assert not torch.allclose(model(indices), before)
    torch.testing.assert_close(model(indices), naive(indices))


def test_a_compiled_model_follows_a_rebuild():
    model, indices = ft.TGL(SHAPE, 3, 2, seed=0), random_indices(SHAPE, 30)
    compiled = torch.compile(model, backend="eager")
    compiled(indices)
    model.factors[2].detach().copy_(model.factors[2].flip(0))
    model.rebuild_graphs()
    torch.testing.assert_close(compiled(indices), model(indices))
