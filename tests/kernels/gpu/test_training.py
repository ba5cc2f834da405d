"""How the Triton trainer cuts an epoch into launches and CUDA graphs."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

import fasttucker as ft
from fasttucker.kernels.gpu import replay, step, training
from fasttucker.kernels.spec import StepSettings
from tests.cases import unit_data
from tests.training.test_steps import check

SHAPE = (7, 11, 90)
BIASED = {"biases": True, "nonnegative": True}
both_models = pytest.mark.parametrize(("name", "build"), [("KaBiN", {}), ("CP", BIASED)])


def trainer_for(model, data, batch_size=32, lr=0.05, shuffle=True, seed=0):
    settings = StepSettings(batch_size, lr, 0.0, "mse", 1.0, (0.0,) * 3, False, shuffle, seed)
    return training.FusedTrainer(model.fused_score(), data.indices, data.values, settings)


@both_models
@pytest.mark.parametrize("sparse", [False, True])
def test_batches_too_large_for_one_launch(device, monkeypatch, launches, name, build, sparse):
    monkeypatch.setattr(step, "ONE_WAVE", 0)
    check(name, device, unit_data(SHAPE, 150), build, epochs=1, batch_size=100, sparse=sparse)
    assert launches == ["_slopes_kernel", "_backward_kernel", "_adam_kernel"] * 2


@both_models
def test_a_step_is_two_launches(device, launches, name, build):
    check(name, device, unit_data(SHAPE, 150), build, epochs=1, batch_size=100)
    assert launches == ["_step_kernel", "_adam_kernel"] * 2


@both_models
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.usefixtures("deterministic")
def test_deterministic_steps(device, name, build, sparse):
    """The audited interpreter fails any launch that adds twice to one address."""
    check(name, device, unit_data(SHAPE, 150), build, epochs=1, batch_size=100, sparse=sparse)


def test_each_epoch_is_a_new_order_fixed_by_the_seed(device):
    data, model = unit_data(SHAPE, 60), ft.CP(SHAPE, 3, seed=0).to(device)
    states = torch.get_rng_state(), np.random.get_state()[1]

    def visited(seed, epoch):
        trainer = trainer_for(model, data, lr=0.0, seed=seed)
        loss = trainer.run_epoch(epoch)
        errors = model(data.indices).detach().cpu().numpy() - data.values
        assert loss == pytest.approx(np.mean(errors**2), rel=1e-5)
        return trainer._staged_indices.tolist()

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


class OnlyViews(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.is_view, f"{func} ran during a capture"
        return func(*args, **(kwargs or {}))


class RecordedGraph:
    """Like a CUDA graph, runs nothing while it captures, and replays with frozen arguments."""

    def __init__(self, job):
        self.launches = []
        with OnlyViews(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(InterpretedFunction, "run", lambda *a, **k: self.launches.append((a, k)))
            job()

    def replay(self):
        for args, options in self.launches:
            InterpretedFunction.run(*args, **options)


@pytest.mark.parametrize("options", [{"smoothness": {1: 0.01}}, {"sparse": True}])
def test_replayed_steps_follow_adam(backend, device, monkeypatch, launches, options):
    if backend == "interpreter":
        monkeypatch.setattr(replay, "CapturedGraph", RecordedGraph)
        monkeypatch.setattr(training, "replayer_for", replay.Replayer)
    monkeypatch.setattr(training, "GRAPH_STEPS", 2)
    # An epoch is two runs of two steps, then one short step.
    check("CP", device, unit_data(SHAPE, 75), epochs=3, batch_size=16, l2=1e-3, **options)
    assert launches.count("_adam_kernel") == 2 * (2 + 1)  # Each run once directly, once captured.
