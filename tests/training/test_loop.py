import numpy as np
import pytest
import torch
from torch import nn

import fasttucker as ft
from fasttucker.training.loop import prefers_sparse
from fasttucker.training.prediction import predict
from tests.cases import SHAPE, unit_data


def kabin(seed=0):
    return ft.KaBiN(SHAPE, 3, seed=seed)


def mse(model, data):
    return np.mean((predict(model, data.indices).cpu().numpy() - data.values) ** 2)


def test_a_planted_tensor_is_recovered():
    indices = np.argwhere(np.ones((20, 20, 30)))
    values = predict(ft.KaBiN((20, 20, 30), 3, seed=7), indices)
    train, valid, test = ft.Observations(indices, values).split(0.3, 0.1, 0.6)
    model = ft.KaBiN((20, 20, 30), 3, seed=0)
    ft.fit(model, train, valid, batch_size=256, lr=0.02)
    assert mse(model, test) < 1e-3 * test.values.var()


def test_early_stopping_restores_the_best_epoch(device):
    (train, valid), model = unit_data(count=120).split(0.5, 0.5), kabin().to(device)
    history = ft.fit(model, train, valid, lr=0.1, patience=3)
    assert history.best_epoch == np.argmin(history.valid_loss)
    assert len(history.train_loss) == len(history.valid_loss) == history.best_epoch + 4
    assert mse(model, valid) == pytest.approx(min(history.valid_loss), rel=1e-5)


def test_without_validation_every_epoch_runs():
    history = ft.fit(kabin(), unit_data(), epochs=30, patience=1)
    assert (len(history.train_loss), history.valid_loss, history.best_epoch) == (30, [], 29)


def test_the_seed_fixes_the_order():
    first, again, other = (
        ft.fit(kabin(), unit_data(), epochs=2, batch_size=50, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_thread_count_changes_no_bit(threads):
    data, results = unit_data((900, 12, 300), 100_001), []
    for count in (1, 2, 3):
        threads(count)
        model = ft.KaBiN(data.shape, 3, seed=0)
        history = ft.fit(model, data, data, epochs=2, batch_size=4096)
        results.append((history, predict(model, data.indices).numpy().tobytes()))
    assert results[0] == results[1] == results[2]


def test_an_interrupt_leaves_the_best_epoch():
    (train, valid), model, seen = unit_data().split(0.5, 0.5), kabin(), []

    def interrupt(epoch, train_loss, valid_loss):
        seen.append(valid_loss)
        if epoch == 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ft.fit(model, train, valid, lr=0.1, patience=None, progress=interrupt)
    assert mse(model, valid) == pytest.approx(min(seen), rel=1e-5)
    assert min(seen) < seen[-1]


@pytest.mark.parametrize("kind", [ft.CP, ft.TGL])
def test_divergence_names_the_epoch_and_rate(kind):
    model = kind(SHAPE, 3, seed=0)
    with pytest.raises(ValueError, match=r"diverged in epoch \d+ at learning rate 1e\+20"):
        ft.fit(model, unit_data(), lr=1e20, batch_size=50)
    assert all(param.isfinite().all() for param in model.parameters())


class Additive(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.ModuleList(
            nn.Embedding.from_pretrained(torch.zeros(n, 1), False) for n in SHAPE
        )
        self.dropout = nn.Dropout(0.1)

    def forward(self, i, j, k):
        return self.dropout(self.rows[0](i) + self.rows[1](j) + self.rows[2](k))


def test_any_module_trains_without_touching_global_state():
    data, before = unit_data(), torch.get_rng_state()
    models = [Additive().eval(), Additive()]
    first, second = (ft.fit(model, data, data, epochs=20, lr=0.05) for model in models)
    assert first == second
    assert min(first.valid_loss) < 0.3 * first.valid_loss[0]
    assert [model.training for model in models] == [False, True]
    assert torch.equal(torch.get_rng_state(), before)


def test_a_changed_equation_is_not_fused_away():
    class Flipped(ft.KaBiN):
        def forward(self, *indices):
            return 1 - super().forward(*indices)

    hooked, data = kabin(), unit_data()
    hooked.register_forward_hook(lambda module, arguments, output: 1 - output)
    for model in (Flipped(SHAPE, 3, seed=0), hooked):
        before = mse(model, data)
        assert ft.fit(model, data, epochs=1).train_loss[0] == pytest.approx(before, rel=1e-5)


def test_a_function_as_the_loss(tmp_path):
    data, weights = unit_data(), np.arange(len(unit_data())) % 3
    options = {"epochs": 3, "weights": weights, "valid_weights": weights[::-1]}
    fused = ft.fit(kabin(), data, data, loss="mae", **options)
    own = nn.L1Loss(reduction="none")
    history = ft.fit(kabin(), data, data, loss=own, checkpoint=tmp_path / "fit", **options)
    np.testing.assert_allclose(history.train_loss, fused.train_loss, 1e-5)
    np.testing.assert_allclose(history.valid_loss, fused.valid_loss, 1e-5)
    with pytest.raises(ValueError, match="other loss"):
        ft.fit(kabin(), data, data, loss="mae", checkpoint=tmp_path / "fit", **options)


def test_a_subclass_with_its_own_activation():
    class Counts(ft.KaBiN):
        sigmoid_output = False

        def predict(self, indices):
            return nn.functional.softplus(self.logits(indices))

    data, model = unit_data(), Counts(SHAPE, 3, seed=0)
    ft.fit(model, data.with_values(data.values + 4), epochs=60, lr=0.1, loss="poisson")
    assert predict(model, data.indices).mean() == pytest.approx(4.5, abs=0.1)


def test_the_quantile_loss_fits_its_level():
    data, model = unit_data(count=3000), kabin()
    ft.fit(model, data, epochs=100, lr=0.02, loss="quantile", quantile=0.9)
    below = data.values < predict(model, data.indices).numpy()
    assert below.mean() == pytest.approx(0.9, abs=0.02)


def test_a_swapped_parameter_of_the_wrong_shape_is_refused():
    model = kabin()
    model.core = nn.Parameter(torch.zeros(2, 2, 2))
    with pytest.raises(ValueError, match="ranks"):
        ft.fit(model, unit_data())


def test_memory_mapped_entries_train_like_arrays(tmp_path):
    data = unit_data()
    arrays = {"indices": data.indices, "values": data.values.astype(np.float32)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    maps = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in arrays]
    mapped = ft.Observations(*maps, SHAPE, assume_unique=True)
    assert np.shares_memory(mapped.indices, maps[0])
    plain = ft.Observations(*arrays.values(), SHAPE)
    assert ft.fit(kabin(), mapped, mapped, epochs=2) == ft.fit(kabin(), plain, plain, epochs=2)


def test_the_bar_goes_to_stderr(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    ft.fit(kabin(), unit_data(), epochs=2)
    assert capsys.readouterr() == ("", "")
    ft.fit(kabin(), unit_data(), epochs=2, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "epoch 2" in err


def test_sparse_adam_is_preferred_only_for_large_tables():
    assert prefers_sparse(ft.CP((100_000, 10), 1), 1024)
    assert not prefers_sparse(ft.CP((30, 30, 1464), 1), 1024)


def test_bad_arguments():
    data = unit_data()
    for error, message, arguments in [
        (ValueError, "Completer", {"train": data.with_values(data.values * 5)}),
        (IndexError, "mode 2", {"valid": unit_data((7, 11, 400))}),
        (ValueError, "2 modes", {"train": unit_data((7, 11))}),
        (ValueError, "no entries", {"valid": data.take(slice(0))}),
        (TypeError, "Observations", {"train": data.values}),
        (ValueError, "batch_size", {"batch_size": 0}),
        (TypeError, "epochs", {"epochs": 2.5}),
        (ValueError, "lr", {"lr": float("nan")}),
        (ValueError, "l2", {"l2": -1}),
        (ValueError, "loss must be", {"loss": "hinge"}),
        (ValueError, "reduction", {"loss": nn.L1Loss()}),
        (ValueError, "quantile", {"loss": "quantile", "quantile": 1}),
        (ValueError, "weights has shape", {"weights": [1.0]}),
        (ValueError, "non-negative", {"weights": -data.values}),
        (ValueError, "finite", {"weights": data.values * np.nan}),
        (ValueError, "all zero", {"weights": data.values * 0}),
        (ValueError, "needs valid", {"valid_weights": data.values}),
        (ValueError, "mode 3", {"smoothness": {3: 1}}),
        (ValueError, "sparse", {"smoothness": {0: 1}, "sparse": True}),
        (ValueError, "no parameter", {"model": kabin().requires_grad_(False)}),
    ]:
        with pytest.raises(error, match=message):
            ft.fit(**{"model": kabin(), "train": data} | arguments)
