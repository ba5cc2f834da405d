"""How the Triton trainer cuts an epoch into launches and CUDA graphs."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fasttucker as ft
from fasttucker.kernels.gpu import launch, passes, replay, staging, training
from fasttucker.kernels.spec import StepSettings
from tests.cases import unit_data
from tests.training.test_steps import check

SHAPE = (7, 11, 90)
BIASED = {"biases": True, "nonnegative": True}


def trainer_for(model, data, batch_size=32, lr=0.05, shuffle=True, seed=0):
    settings = StepSettings(batch_size, lr, 0.0, "mse", 1.0, (0.0,) * 3, False, shuffle, seed)
    return training.FusedTrainer(model.fused_score(), data.indices, data.values, settings)


def started(model):
    model.started.fill_(True)
    for factor in model.factors:
        factor.detach().sub_(0.4)  # So that the ReLU matters.


def check_briefly(name, device, build=(), count=70, **options):
    options = {"epochs": 1, "batch_size": 40, "l2": 1e-3} | options
    if name == "CoSTCo":
        options["prepare"] = lambda model: model.start_at(0.5)
    return check(name, device, unit_data(SHAPE, count), build, **options)


STEPS = {
    "unrolled": ["unrolled"],
    "scalar": ["scalar_backward"],
    "grouped": ["slices", "grouped", "slices"],
    "dense": ["pack", "dense_rows", "dense_finish", "dense_rows", "dense_rows", "dense_core"],
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("KaBiN", {"sparse": True, "weights": np.arange(70) % 4, "dtype": torch.float32}),
        ("Tucker", {"smoothness": {0: 0.01}, "loss": "huber"}),
    ],
)
def test_each_design_follows_adam(device, design, launches, name, options):
    check_briefly(name, device, **options)
    step = [*STEPS[design], *["smoothness"] * ("smoothness" in options), "adam"]
    assert launches == ["stage", *step, *step]


@pytest.mark.parametrize("frozen", ["factors.0", "core"])
def test_each_design_leaves_frozen_parameters(device, design, frozen):
    check_briefly("KaBiN", device, prepare=lambda m: m.get_parameter(frozen).requires_grad_(False))


@pytest.mark.parametrize("design", ["grouped"], indirect=True)
def test_grouped_batches_are_sorted_and_keep_their_entries(device, design):
    data = unit_data(SHAPE, 100)
    trainer = trainer_for(ft.KaBiN(SHAPE, 3, seed=0).to(device), data)
    orders = [trainer._stage.order(3, keys).cpu().split(32) for keys in (trainer._keys, None)]
    for found, shuffled in zip(*orders, strict=True):
        assert (np.diff(data.indices[found, 0]) >= 0).all()
        assert sorted(found) == sorted(shuffled)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", ["CP", "NCF", "NeuMF", "CoSTCo"])
def test_a_step_is_two_launches(device, launches, name, sparse):
    check_briefly(name, device, BIASED if name == "CP" else {}, sparse=sparse)
    step = ["cp" if name == "CP" else "network", "adam"]
    assert launches == ["stage", *step, *step]


@pytest.mark.parametrize("name", ["CP", "NeuMF"])
def test_adam_sums_and_clears_the_copies(device, monkeypatch, name):
    for limit in ("CROWDED_BATCH", "CROWDED_ROW", "CROWDED_WRITERS"):
        monkeypatch.setattr(passes, limit, 2)
    monkeypatch.setattr(passes.Design, "copies", 2)
    check_briefly(name, device, smoothness={0: 0.01})


@pytest.mark.parametrize(
    ("name", "build", "options"),
    [
        ("KaBiN", {}, {"sparse": True, "batch_size": 70}),
        ("CP", BIASED, {"sparse": True}),
        ("NeuMF", {}, {}),
        ("CoSTCo", {}, {}),
        ("TGL", {"neighbors": 2}, {"prepare": started}),
    ],
)
@pytest.mark.usefixtures("deterministic")
def test_deterministic_steps(device, name, build, options):
    """The audited interpreter fails any launch whose programs add to one address."""
    check_briefly(name, device, build, **options)


@pytest.mark.parametrize(("layers", "every"), [(1, None), (3, 2)])
def test_recorded_steps_follow_the_rebuilt_graphs(device, launches, layers, every):
    build = {"neighbors": 2, "layers": layers, "rebuild_every": every}
    check_briefly(
        "TGL", device, build, 64, prepare=started, batch_size=16, epochs=2 // (every or 1)
    )
    assert launches.count("stage") == 2
    assert launches.count("adam") == (every or 4)  # The second run replays the first.


@pytest.mark.parametrize("frozen", ["factors.1", "weights.1"])
def test_tgl_with_hubs_and_frozen_parameters(device, launches, frozen):
    def prepare(model):
        started(model)
        model.factors[0].detach()[1:] = 0  # All ties go to the first row.
        model.get_parameter(frozen).requires_grad_(False)

    check("TGL", device, unit_data((140, 5), 30), {"neighbors": 1}, prepare, epochs=1)
    assert "spans" in launches


@pytest.mark.parametrize(("name", "widest"), [("NCF", 85), ("CoSTCo", 64), ("TGL", 64)])
def test_layers_too_wide_for_the_kernels_train_on_autograd(device, name, widest):
    models = [getattr(ft, name)((2, 2, 2), rank).to(device) for rank in (widest, widest + 1)]
    assert [training.can_train(model.fused_score()) for model in models] == [True, False]


def test_each_epoch_is_a_new_order_fixed_by_the_seed(device):
    data, model = unit_data(SHAPE, 60), ft.CP(SHAPE, 3, seed=0).to(device)
    states = torch.get_rng_state(), np.random.get_state()[1]

    def visited(seed, epoch):
        trainer = trainer_for(model, data, lr=0.0, seed=seed)
        loss = trainer.run_epoch(epoch)
        errors = model(data.indices).detach().cpu().numpy() - data.values
        assert loss == pytest.approx(np.mean(errors**2), rel=1e-5)
        return torch.cat([indices for indices, _ in trainer._stage.batches(60)]).tolist()

    first, again, next_epoch, other_seed = map(visited, (0, 0, 0, 1), (0, 0, 1, 0))
    assert first == again
    assert next_epoch != first != other_seed != next_epoch
    assert sorted(first) == sorted(data.indices.tolist())
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1]), (states[0].numpy(), states[1])
    )


def test_resuming_needs_only_the_model_and_the_state(device):
    data = unit_data(SHAPE, 60)
    models = [ft.CP(SHAPE, 3, seed=seed).to(device, torch.float64) for seed in (0, 1)]
    original, resumed = (trainer_for(model, data) for model in models)
    original.run_epoch(0)
    models[1].load_state_dict(models[0].state_dict())
    for name, tensor in resumed.state().items():
        tensor.copy_(original.state()[name])
    assert resumed.run_epoch(1) == pytest.approx(original.run_epoch(1), rel=1e-12)
    torch.testing.assert_close(*(model.state_dict() for model in models))


class OnlyViewsAndScratch(TorchDispatchMode):
    """Any other op would run once, while the steps are recorded, and never in a replay."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.is_view or func.__name__.startswith("new_"), f"{func} ran in a recording"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["KaBiN", "CoSTCo"])
def test_replayed_steps_follow_adam(device, monkeypatch, launches, name):
    def record(job):
        with OnlyViewsAndScratch():
            return launch.record(job)

    monkeypatch.setattr(replay, "record", record)
    monkeypatch.setattr(staging, "RUN_STEPS", 2)
    # An epoch is two runs of two steps, then one short step.
    check_briefly(name, device, count=36, epochs=2, batch_size=8, smoothness={1: 0.01})
    assert launches.count("adam") == 2 + 1  # Each kind of run goes through Python once.


@pytest.mark.parametrize("design", ["grouped", "dense"], indirect=True)
def test_a_replay_sees_the_new_core(device, monkeypatch, design):
    monkeypatch.setattr(staging, "RUN_STEPS", 1)
    check_briefly("KaBiN", device, count=24, batch_size=8)
