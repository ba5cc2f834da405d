import math

import pytest
import torch

import fasttucker as ft
from tests.cases import SHAPE, normal, random_indices
from tests.training.test_steps import check


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("init", ["kaiming", "uniform"])
def test_ablation_variants(bias, init):
    model = ft.KaBiN((300, 300, 300), rank=6, bias=bias, init=init, seed=0)
    names = {"factors.0", "factors.1", "factors.2", "core"} | ({"bias"} if bias else set())
    assert set(model.state_dict()) == names
    assert not bias or model.bias.item() == 0
    for param, fan_in in ((model.factors[1], 6), (model.core, 216)):
        high = math.sqrt(6 / fan_in) if init == "kaiming" else 1
        low = -high if init == "kaiming" else 0
        assert low <= param.min() < low + 0.1 * high
        assert 0.9 * high < param.max() <= high


@pytest.mark.parametrize(
    ("kind", "has_bias"), [(ft.KaBiN, True), (ft.KaBiN, False), (ft.NeuTucF, False)]
)
def test_research_checkpoints_load(kind, has_bias):
    tables = [normal(rows, 3, seed=rows) for rows in SHAPE]
    state = {f"embedding_layer_{m}.weight": t for m, t in zip("ABC", tables, strict=True)}
    state["tucker_linear_layer.weight"] = weight = normal(1, 27)
    if has_bias:
        state["tucker_linear_layer.bias"] = torch.tensor([0.7])
    keys, model = set(state), kind(SHAPE, 3)
    model.load_state_dict(state)
    assert set(state) == keys
    i, j, k = random_indices(SHAPE, 20).int().T
    outer = torch.einsum("np,nq,nr->npqr", tables[0][i], tables[1][j], tables[2][k]).flatten(1)
    torch.testing.assert_close(
        model(i, j, k).view(-1), (outer @ weight[0] + 0.7 * has_bias).sigmoid()
    )


def test_a_checkpoints_bias_is_never_dropped():
    with pytest.raises(RuntimeError, match=r"Unexpected key.*bias"):
        ft.NeuTucF(SHAPE, 3).load_state_dict(ft.KaBiN(SHAPE, 3).state_dict())


def test_a_huge_core_is_refused():
    with pytest.raises(ValueError, match="1,048,576"):
        ft.KaBiN(SHAPE, rank=10_000)


@pytest.mark.parametrize("options", [{}, {"loss": "logistic"}, {"sparse": True, "l2": 1e-3}])
def test_tucker_trains_on_the_fused_step(options, monkeypatch):
    monkeypatch.delattr("fasttucker.training.trainers.AutogradTrainer")
    check("Tucker", **options)
