import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

from fasttucker.training import perceptron
from fasttucker.training.objective import entry_losses
from fasttucker.training.perceptron import Perceptron, fit_perceptron
from tests import processes


def rows(count, width):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(count, width)).astype(np.float32)
    return features, np.abs(features[:, 0]) - features[:, -1] + 0.1 * rng.normal(size=count)


def plain_forward(tables, hidden):
    for weight, bias in zip(tables[:-2:2], tables[1::2], strict=False):
        hidden = functional.silu(functional.linear(hidden, weight, bias))
    return functional.linear(hidden, *tables[-2:])[:, 0]


@pytest.mark.parametrize(
    ("width", "hidden", "batch_size", "loss", "scale"),
    [
        (1, (), 100, "mse", 1.0),
        (7, (5,), 33, "huber", 0.3),
        (61, (70, 33), 600, "mse", 1.0),
        (18, (32, 3, 9), 2000, "quantile", 0.8),
        (3, (16, 16), 257, "mae", 1.0),
    ],
)
def test_training_follows_float64_adamw(width, hidden, batch_size, loss, scale):
    features, targets = rows(1300, width)
    weights = np.random.default_rng(1).random(1300)
    start = fit_perceptron(features, targets, hidden=hidden, epochs=1)
    options = {"loss": loss, "loss_scale": scale, "batch_size": batch_size, "weight_decay": 0.5}
    found = fit_perceptron(features, targets, weights=weights, epochs=2, start=start, **options)

    tables = [
        torch.tensor(table, dtype=torch.float64, requires_grad=True) for table in start.tables
    ]
    x, y, w = (torch.tensor(a).double() for a in (features, targets, weights / weights.mean()))
    rng, optimiser = np.random.default_rng(0), torch.optim.AdamW(tables, weight_decay=0.5)
    batches = [b for _ in range(2) for b in torch.tensor(rng.permutation(1300)).split(batch_size)]
    for batch, lr in zip(batches, perceptron._one_cycle(3e-3, len(batches)), strict=True):
        optimiser.zero_grad()
        losses = entry_losses(loss, scale, plain_forward(tables, x[batch]), y[batch])
        (losses * w[batch]).mean().backward()
        optimiser.param_groups[0]["lr"] = float(lr)
        optimiser.step()
    for table, expected in zip(found.tables, tables, strict=True):
        np.testing.assert_allclose(table, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(
        found.predict(features), plain_forward(tables, x).detach(), atol=2e-5
    )


def test_it_starts_at_zero_learns_a_bend_and_ignores_threads(threads):
    features, targets = rows(5000, 9)
    assert not fit_perceptron(features, targets, epochs=0).predict(features).any()
    fits = []
    for count in (1, 2):
        threads(count)
        fits.append(fit_perceptron(features, targets, hidden=(64, 32), epochs=30, lr=0.02))
    np.testing.assert_equal(fits[0].state(), fits[1].state())
    assert np.std(fits[0].predict(features) - targets) < 0.12


def test_copies_predict_the_same_and_damaged_states_are_refused():
    features, targets = rows(300, 4)
    model = fit_perceptron(features, targets, hidden=(6, 5))
    state = model.state()
    for copy in (pickle.loads(pickle.dumps(model)), Perceptron.from_state(state)):
        np.testing.assert_array_equal(copy.predict(features[::-1]), model.predict(features)[::-1])
    assert model.predict(features[:0]).shape == (0,)
    for name, table in state.items():
        rest = {key: value for key, value in state.items() if key != name}
        for damaged in (table[1:], table[None], table.astype(float), table * np.nan, None):
            with pytest.raises(ValueError, match="perceptron's"):
                Perceptron.from_state(rest if damaged is None else rest | {name: damaged})
    with pytest.raises(ValueError, match=r"shape \(n, 4\)"):
        model.predict(features[:, :3])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": np.full((20, 2), np.nan)}, "finite"),
        ({"features": np.zeros((0, 2))}, "no rows"),
        ({"targets": np.zeros(19)}, "targets must have shape"),
        ({"weights": np.zeros(20)}, "not all zero"),
        ({"hidden": (4, 0)}, "at least 1"),
        ({"loss": "quantile"}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        fit_perceptron(**{"features": np.zeros((20, 2)), "targets": np.zeros(20)} | change)


def test_it_needs_no_torch_and_sees_ctrl_c():
    code = """
        import signal, sys, numpy as np
        from fasttucker.training.perceptron import fit_perceptron
        data = np.ones((4000, 50)), np.ones(4000)
        fit_perceptron(*data, epochs=1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            fit_perceptron(*data, epochs=100_000)
        except KeyboardInterrupt:
            print("torch" in sys.modules)
    """
    assert processes.output_of(processes.start(code)) == "False"
