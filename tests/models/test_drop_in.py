"""What works on a naive torch model works on every model and op, and on `ft.reference` too."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fasttucker as ft
from tests.cases import SHAPE, factors_for, normal, random_indices, unit_data
from tests.processes import output_of, start

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
INDICES = random_indices(SHAPE, 12)
MODELS = ["KaBiN", "NeuTucF", "Tucker", "CP", "TGL", "CoSTCo", "NCF", "NeuMF"]
NAMES = [*MODELS, "tucker_dot", "cp_dot", "gcn_propagate"]


class OnAnOp(nn.Module):
    """A user's own model, called as ours are."""

    def __init__(self, ops, name):
        super().__init__()
        self.op = getattr(ops, name)
        self.name = name
        self.factors = nn.ParameterList(factors_for(SHAPE, (3, 3, 3)))
        if name != "cp_dot":
            self.core = nn.Parameter(normal(3, 3, 3))
        self.graph = ft.ops.Graph.from_edges(random_indices(SHAPE[2:] * 2, 90).T, SHAPE[2])

    def forward(self, *indices):
        indices = indices[0] if len(indices) == 1 else indices
        factors = list(self.factors)
        if self.name == "tucker_dot":
            return self.op(factors, self.core, indices, self.core[0, 0, 0], sigmoid=True)
        if self.name == "cp_dot":
            return self.op(factors, indices)
        factors[2] = self.op(self.graph, factors[2], self.core[0], relu=True)
        return ft.reference.cp_dot(factors, indices)


def build(library, name, seed=0):
    if name not in MODELS:
        return OnAnOp(ft.ops if library is ft else library, name).double()
    options = {"CP": {"biases": True}, "TGL": {"neighbors": 2}}.get(name, {})
    model = getattr(library, name)(SHAPE, 3, seed=seed, **options).double()
    for number, param in enumerate(model.parameters()):  # So that every unit matters.
        param.detach().add_(0.3 * normal(*param.shape, seed=number))
    return model


@pytest.fixture(params=[ft, ft.reference], ids=["fused", "reference"])
def library(request):
    return request.param


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def model(library, name):
    return build(library, name)


def values_of(model):
    return {key: value.detach() for key, value in model.named_parameters()}


def as_function(model):
    keys = list(values_of(model))
    return lambda *params: func.functional_call(
        model, dict(zip(keys, params, strict=True)), INDICES
    )


def results(module, call=None):
    scores = (module if call is None else call)(INDICES)
    params = dict(module.named_parameters())
    grads = torch.autograd.grad(scores.square().sum(), list(params.values()))
    return scores, dict(zip(params, grads, strict=True))


def test_second_forward_and_batched_derivatives(model):
    params = tuple(model.parameters())
    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(as_function(model), params, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(
        as_function(model), params, check_fwd_over_rev=True, **options
    )


def test_gradient_penalty_of_an_l1_loss(name):
    """The second derivative of abs is a ZeroTensor, which has no address."""
    found = []
    for library in (ft, ft.reference):
        params = list((model := build(library, name)).parameters())
        grads = torch.autograd.grad((model(INDICES) - 0.5).abs().mean(), params, create_graph=True)
        found.append(torch.autograd.grad(sum(grad.square().sum() for grad in grads), params))
    assert_close(*found)


def test_per_sample_gradients(model):
    def loss(values, row):
        return func.functional_call(model, values, (row,)).square()

    each = func.vmap(func.grad(loss), (None, 0))(values_of(model), INDICES)
    assert_close({key: grads.sum(0) for key, grads in each.items()}, results(model)[1])


def test_jvp_and_functionalize(model):
    function = as_function(model)
    params = tuple(values_of(model).values())
    scores, change = func.jvp(function, params, params)
    grads = results(model)[1].values()
    assert_close(
        2 * scores @ change, sum((g * p).sum() for g, p in zip(grads, params, strict=True))
    )
    assert_close(func.functionalize(function)(*params), scores)


def test_a_tangent_that_arrives_in_the_backward_pass(model):
    scores = model(INDICES)
    first = next(model.parameters())
    (want,) = torch.autograd.grad(scores, first, scores, retain_graph=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones_like(scores), scores.detach())
        (grad,) = torch.autograd.grad(scores, first, dual)
        assert_close(forward_ad.unpack_dual(grad).tangent, want)


def test_an_ensemble_under_vmap(library, name):
    members = [build(library, name, seed) for seed in (0, 1)]
    state = func.stack_module_state(members)
    scores = func.vmap(lambda *own: func.functional_call(members[0], own, INDICES))(*state)
    assert_close(scores, torch.stack([member(INDICES) for member in members]))


def test_indices_of_any_shape(model):
    users = torch.arange(7)[:, None]
    items = torch.arange(11, dtype=torch.int32)
    grid = torch.stack(torch.broadcast_tensors(users, items, torch.tensor(2)), -1)
    want = model(grid.view(-1, 3)).view(7, 11)
    assert_close(model(users, items, torch.tensor(2)), want)
    assert_close(model(grid), want)
    assert_close(model(grid[3, 4]), want[3, 4])
    assert_close(model(*grid[3, 4]), want[3, 4])
    assert_close(model(*grid[:, :1].unbind(-1)), want[:, :1])
    assert model(users, items[:0], torch.tensor(2)).shape == (7, 0)


@pytest.mark.parametrize("op", ["cp_dot", "tucker_dot"])
def test_rows_of_any_shape(op):
    rows = [normal(5, 1, 3), normal(4, 3, seed=1), normal(3, seed=2)]
    core = [normal(3, 3, 3)] * (op == "tucker_dot")
    assert_close(*(getattr(ops, op)(rows, *core) for ops in (ft.ops, ft.reference)))


def test_checkpointing_and_dispatch_modes(model):
    want = results(model)
    assert_close(results(model, lambda x: checkpoint(model, x, use_reentrant=False)), want)
    with FlopCounterMode(display=False):
        assert_close(results(model, model.forward), want)


class Everything(nn.Module):
    """Tracing is slow, so one trace covers them all."""

    def __init__(self, library):
        super().__init__()
        self.members = nn.ModuleList(build(library, name) for name in NAMES if name != "NeuTucF")

    def forward(self, indices):
        return torch.stack([member(indices) for member in self.members])


def test_compiling_without_a_break(library):
    model = Everything(library)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(results(model, compiled), results(model))


def test_compiled_code_runs_the_kernels():
    graphs = []
    model = torch.compile(
        build(ft, "Tucker"), backend=lambda graph, _: graphs.append(graph) or graph
    )
    model(INDICES)
    assert "fasttucker.fused" in graphs[0].code


def test_exporting_for_any_batch_size(library):
    model = Everything(library)
    batch = {"indices": {0: torch.export.Dim("batch")}}
    program = torch.export.export(model, (INDICES[:5].clone(),), dynamic_shapes=batch)
    assert_close(results(program.module()), results(model))
    assert "fasttucker" not in program.graph_module.code


def test_onnx(library, tmp_path):
    model = Everything(library).float().eval()
    batch = {"indices": {0: "batch"}}
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (INDICES[:5].clone(),), path, dynamic_shapes=batch, verbose=False)
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"indices": INDICES.numpy()})
    np.testing.assert_allclose(scores, model(INDICES).detach(), atol=1e-4)


def test_onnx_with_an_input_for_each_mode(library, tmp_path):
    model = build(library, "KaBiN").float().eval()
    columns = dict(zip("ijk", INDICES.T.contiguous(), strict=True))
    axes = {key: {0: "batch"} for key in columns}
    path = tmp_path / "model.onnx"
    options = {"input_names": list(columns), "dynamic_axes": axes, "verbose": False}
    torch.onnx.export(model, tuple(x[:5].clone() for x in columns.values()), path, **options)
    feed = {key: column.numpy() for key, column in columns.items()}
    (scores,) = onnxruntime.InferenceSession(path).run(None, feed)
    np.testing.assert_allclose(scores, model(INDICES).detach(), atol=1e-5)


def test_a_saved_program_needs_only_torch(tmp_path):
    model = build(ft, "TGL")
    torch.export.save(torch.export.export(model, (INDICES,)), tmp_path / "model.pt2")
    code = """
        import sys, torch
        program = torch.export.load(sys.argv[1])
        print(program.module()(*program.example_inputs[0]).sum().item())
    """
    total = float(output_of(start(code, tmp_path / "model.pt2")))
    assert total == pytest.approx(model(INDICES).sum().item())


def test_an_exported_op_under_autocast():
    class Mixed(nn.Module):
        def forward(self, a, b, core):
            return ft.ops.tucker_dot([a @ core, b], core)

    arguments = normal(50, 3), normal(50, 3, seed=1), normal(3, 3)
    exported = torch.export.export(Mixed(), arguments).module()
    with torch.autocast("cpu"):
        assert_close(exported(*arguments).float(), Mixed()(*arguments), atol=0.2, rtol=0)


def halved(base, method):
    def replacement(self, *arguments):
        result = getattr(base, method)(self, *arguments)
        return [x / 2 for x in result] if isinstance(result, list) else result / 2

    return replacement


@pytest.mark.parametrize("how", ["subclass", "mixin", "attribute"])
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("KaBiN", "logits"),
        ("Tucker", "predict"),
        ("CP", "forward"),
        ("CP", "_signed"),
        ("TGL", "propagated_factors"),
        ("NCF", "_through_modules"),
        ("CoSTCo", "_rows"),
    ],
)
def test_a_changed_equation_is_never_bypassed(library, name, method, how):
    base = getattr(library, name)
    change = {method: halved(base, method)}
    kinds = {
        "subclass": type("Changed", (base,), change),
        "mixin": type("Changed", (type("Mixin", (), change), base), {}),
    }
    model = kinds.get(how, base)(SHAPE, 3, seed=0)
    if how == "attribute":
        setattr(model, method, change[method].__get__(model))
    getattr(model, "started", torch.zeros(())).fill_(1)
    data = unit_data(count=50)
    scores = model(data.indices).detach()
    assert not torch.allclose(scores, base(SHAPE, 3, seed=0)(data.indices), atol=1e-6, rtol=0)
    assert_close(model.reconstruct()[tuple(data.indices.T)], scores)
    (loss,) = ft.fit(model, data, epochs=1).train_loss
    assert loss == pytest.approx(np.mean((scores.numpy() - data.values) ** 2), rel=1e-5)


def test_a_subclass_that_declines_the_fused_step_keeps_its_equation():
    methods = {"predict": halved(ft.CP, "predict"), "fused_score": lambda self: None}
    model = type("Halved", (ft.CP,), methods)(SHAPE, 3)
    assert_close(model.reconstruct()[tuple(INDICES.T)], model(INDICES))


def test_tgl_trains_on_a_subclasss_graph():
    class Unlinked(ft.TGL):
        def graph(self, mode):
            return ft.ops.Graph.from_edges(torch.zeros(2, 0, dtype=torch.int64), self.shape[mode])

    model = Unlinked(SHAPE, 3, seed=0)
    model.started.fill_(True)
    data = unit_data(count=50)
    losses = [ft.fit(each, data, epochs=1).train_loss for each in (model, ft.CP(SHAPE, 3, seed=0))]
    assert losses[0] == pytest.approx(losses[1])


def test_a_subclass_that_keeps_the_equation_stays_fused(monkeypatch):
    class Named(ft.KaBiN):
        def __init__(self):
            super().__init__(SHAPE, 3)

        def describe(self):
            return "traffic"

    monkeypatch.delattr("fasttucker.training.trainers.AutogradTrainer")
    assert len(ft.fit(Named(), unit_data(), epochs=1).train_loss) == 1
