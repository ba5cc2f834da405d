import signal

import pytest
import torch

import fasttucker as ft
from tests.cases import SHAPE, unit_data
from tests.processes import start

OPTIONS = {"batch_size": 50, "lr": 0.02, "patience": None, "checkpoint_seconds": 0}


def run(model, **options):
    history = ft.fit(model, *unit_data().split(0.7, 0.3), **OPTIONS | options)
    return history, {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def assert_same(first, second):
    assert first[0] == second[0]
    torch.testing.assert_close(first[1], second[1], atol=0, rtol=0)


def test_a_killed_fit_resumes_to_the_same_bits(tmp_path):
    code = """
        import sys
        import fasttucker as ft
        from tests.training.test_checkpoint import SHAPE, run

        report = lambda epoch, *_: epoch == 5 and print(flush=True)
        run(ft.KaBiN(SHAPE, 3, seed=0), epochs=10**6, checkpoint=sys.argv[1], progress=report)
    """
    path, epochs = tmp_path / "fit.checkpoint", []
    with start(code, path) as process:
        process.stdout.readline()
        process.kill()
    assert process.returncode == -signal.SIGKILL

    def stop_soon(epoch, *_):
        epochs.append(epoch)
        if len(epochs) == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(ft.KaBiN(SHAPE, 3, seed=1), epochs=10**6, checkpoint=path, progress=stop_soon)
    assert epochs[0] > 5
    total = epochs[-1] + 4
    resumed = run(ft.KaBiN(SHAPE, 3, seed=1), epochs=total, checkpoint=path)
    assert_same(resumed, run(ft.KaBiN(SHAPE, 3, seed=0), epochs=total))


@pytest.mark.parametrize(
    ("name", "sparse"), [("CP", True), ("TGL", False), ("CoSTCo", False), ("NeuMF", True)]
)
def test_every_trainer_resumes(tmp_path, name, sparse):
    def fit(epochs, seed, **options):
        model = getattr(ft, name)(SHAPE, 3, seed=seed)
        if name == "TGL":  # The warm start's length would follow `epochs`.
            model.started.fill_(True)
        return run(model, epochs=epochs, sparse=sparse, **options)

    fit(2, 0, checkpoint=tmp_path / "fit")
    assert_same(fit(5, 1, checkpoint=tmp_path / "fit"), fit(5, 0))


def test_another_fits_file_is_refused_and_kept(tmp_path):
    path = tmp_path / "fit"
    run(ft.CP(SHAPE, 3, seed=0), epochs=1, checkpoint=path)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="other lr"):
        run(ft.CP(SHAPE, 3), checkpoint=path, lr=0.5)
    with pytest.raises(ValueError, match="other parameter shapes"):
        run(ft.CP(SHAPE, 3, biases=True), checkpoint=path)
    with pytest.raises(ValueError, match="other train"):
        ft.fit(ft.CP(SHAPE, 3), unit_data(seed=1), checkpoint=path, **OPTIONS)
    assert path.read_bytes() == saved
    path.write_bytes(saved[:-9])
    with pytest.raises(ValueError, match="not a fasttucker checkpoint"):
        run(ft.CP(SHAPE, 3), checkpoint=path)
    assert path.read_bytes() == saved[:-9]
