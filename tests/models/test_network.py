"""NCF, NeuMF and CoSTCo on the fused perceptron, against their own torch modules."""

import numpy as np
import pytest
import torch
from numba.core import event
from torch import nn
from torch.func import functional_call

import fasttucker as ft
from tests.cases import SHAPE, assert_matches_reference, normal, random_indices, unit_data
from tests.training.test_steps import WEIGHTS, check

INDICES = random_indices(SHAPE, 20)


@pytest.fixture(params=["NCF", "NeuMF", "CoSTCo"])
def name(request):
    return request.param


def as_function(model, indices):
    names = [name for name, _ in model.named_parameters()]
    return lambda *params: functional_call(model, dict(zip(names, params, strict=True)), indices)


def stirred(model):
    """Parameters with which every unit matters, and some are inactive."""
    return [p.detach() + 0.3 * normal(*p.shape, seed=n) for n, p in enumerate(model.parameters())]


def ran_on_kernels(scores):
    return scores.grad_fn.name() == "_EagerBackward"


def is_fused(model):
    return ran_on_kernels(model(INDICES))


@pytest.mark.parametrize(
    ("shape", "rank", "count"),
    [(SHAPE, 1, 1), (SHAPE, 7, 1500), (SHAPE, 19, 300), ((9, 4), 33, 70)],
)
def test_values_and_gradients(name, shape, rank, count):
    indices = random_indices(shape, count)
    models = [getattr(library, name)(shape, rank, seed=0) for library in (ft, ft.reference)]
    functions = [as_function(model, indices) for model in models]
    assert_matches_reference(*functions, stirred(models[0]), "cpu")


def test_ncf_with_a_rank_for_each_mode():
    models = [library.NCF(SHAPE, (2, 17, 5), seed=0) for library in (ft, ft.reference)]
    assert [is_fused(model) for model in models] == [True, False]
    assert_matches_reference(*(as_function(m, INDICES) for m in models), stirred(models[0]), "cpu")


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_first_and_second_derivatives(name):
    model = getattr(ft, name)(SHAPE, 5, seed=0)
    params = [param.double().requires_grad_() for param in stirred(model)]
    function = as_function(model, INDICES)
    assert ran_on_kernels(function(*params))
    assert function(*params).std() > 0
    assert torch.autograd.gradcheck(function, params, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, params, fast_mode=True)


def test_torch_can_still_transform_and_trace_them(name):
    model = getattr(ft, name)(SHAPE, 3, seed=0)
    function, params = as_function(model, INDICES), list(model.parameters())
    slope = torch.func.grad(lambda first: function(first, *params[1:]).sum())(params[0])
    torch.testing.assert_close(slope, torch.autograd.grad(model(INDICES).sum(), params[0])[0])
    exported = torch.export.export(model, (INDICES,)).module()
    for traced in (exported, torch.compile(model, fullgraph=True, backend="eager")):
        torch.testing.assert_close(traced(INDICES), model(INDICES))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.tower[1].register_forward_hook(lambda _, __, out: out + 1),
        lambda model: model.tower.__setitem__(1, nn.Tanh()),
        lambda model: model.tower.append(nn.Tanh()),
        lambda model: setattr(model.tower[0], "bias", None),
        lambda model: nn.utils.parametrizations.weight_norm(model.tower[0]),
    ],
)
def test_a_changed_part_is_obeyed(change):
    def prepare(model):
        change(model)
        assert not is_fused(model.double())

    check("NCF", prepare=prepare, epochs=1)


def test_layers_that_do_not_fit_never_reach_the_kernel(name):
    for key, _ in getattr(ft, name)(SHAPE, 3).named_parameters():
        model, (owner, _, leaf) = getattr(ft, name)(SHAPE, 3), key.rpartition(".")
        cut = nn.Parameter(model.get_parameter(key).detach()[..., 1:])
        model.get_submodule(owner).register_parameter(leaf, cut)
        assert model.fused_score() is None


def started(model):
    getattr(model, "started", torch.zeros(())).fill_(1)


@pytest.mark.parametrize(
    "options",
    [
        {"l2": 1e-3, "dtype": torch.float32, "lr": 0.003},
        {"sparse": True, "l2": 1e-3},
        {"loss": "huber", "loss_scale": 0.2, "smoothness": {0: 0.01, -1: 0.003}},
        {"loss": "logistic", "weights": WEIGHTS},
        {"loss": "quantile", "quantile": 0.8},
    ],
)
def test_steps_follow_torch(name, options, monkeypatch):
    monkeypatch.delattr("fasttucker.training.trainers.AutogradTrainer")
    check(name, prepare=started, **{"lr": 0.01} | options)


@pytest.mark.parametrize("frozen", ["factors.0", "product_factors.1", "tower.0.weight", "output"])
def test_frozen_parameters(frozen):
    def prepare(model):
        for key, param in model.named_parameters():
            param.requires_grad_(not key.startswith(frozen))

    check("NeuMF", prepare=prepare, l2=1e-2, epochs=1)


@pytest.mark.parametrize(("batch_size", "sparse"), [(3000, False), (3000, True), (40, False)])
def test_large_tables_on_threads(name, threads, batch_size, sparse):
    data, states = unit_data((9000, 12, 300), max(400, 2 * batch_size + 7)), []
    options = {"batch_size": batch_size, "sparse": sparse, "lr": 0.01, "epochs": 1}
    for count in (1, 2):
        threads(count)
        states.append(check(name, data=data, prepare=started, **options).state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_a_checkpoint_of_the_autograd_trainer_resumes_on_the_kernel(name, sparse, tmp_path):
    data, options = unit_data(), {"batch_size": 100, "lr": 0.01, "sparse": sparse}
    whole, first, second = (getattr(ft, name)(SHAPE, 3, seed=0).double() for _ in range(3))
    expected = ft.fit(whole, data, epochs=4, **options)
    first.output.register_forward_hook(lambda *_: None)
    ft.fit(first, data, epochs=2, checkpoint=tmp_path / "state", **options)
    history = ft.fit(second, data, epochs=4, checkpoint=tmp_path / "state", **options)
    np.testing.assert_allclose(history.train_loss, expected.train_loss)
    torch.testing.assert_close(second.state_dict(), whole.state_dict())


def test_other_ranks_and_models_compile_nothing():
    ft.fit(ft.NCF(SHAPE, 3), unit_data(), epochs=1)
    with event.install_recorder("numba:compile") as recorder:
        for kind, rank in ((ft.NCF, 40), (ft.NeuMF, 9), (ft.CoSTCo, 17)):
            ft.fit(kind(SHAPE, rank), unit_data(), epochs=1)
    assert not recorder.buffer
