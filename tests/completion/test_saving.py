import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import fasttucker as ft
from fasttucker.completion import saving
from fasttucker.completion.options import MODELS
from tests.completion.model_files.make import FOLDER, answers, fitted, table
from tests.io.forms import damaged, saved

VERSION_1 = FOLDER / "version1"


@pytest.mark.parametrize("model", MODELS)
def test_version_1_files_still_predict_the_same(model):
    expected = json.loads((VERSION_1 / "expected.json").read_text())[model]
    loaded = ft.Completer.load(VERSION_1 / f"{model}.safetensors")
    np.testing.assert_allclose(answers(loaded), expected, rtol=1e-4, atol=1e-5)


def test_every_model_predicts_the_same_bits_in_a_new_process(tmp_path):
    expected = {}
    for model in MODELS:
        original = fitted(model)
        original.save(tmp_path / model)
        loaded = ft.Completer.load(tmp_path / model)
        assert loaded.options == original.options
        assert loaded.history == original.history
        assert loaded.report == json.loads(json.dumps(original.report))
        expected[model] = answers(original)
    script = (
        "import json, pathlib, sys, fasttucker as ft\n"
        "from tests.completion.model_files.make import answers\n"
        "paths = pathlib.Path(sys.argv[1]).iterdir()\n"
        "print(json.dumps({path.name: answers(ft.Completer.load(path)) for path in paths}))"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], cwd=FOLDER.parents[2]
    )
    assert json.loads(output) == expected


def test_options_of_any_type_are_kept(tmp_path):
    options = {"bounds": (0, np.inf), "ordered": range(2, 3), "positions": {2: np.arange(12) ** 2}}
    ft.Completer("interpolate", seed=np.int64(3), **options).fit(
        table(), modes="site,depth,time"
    ).save(tmp_path / "m")
    loaded = ft.Completer.load(tmp_path / "m").options
    assert (loaded.seed, loaded.bounds, loaded.positions[2][-1]) == (3, (0, np.inf), 121)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_foreign_files_are_refused_and_run_no_code(tmp_path):
    good = (VERSION_1 / "kabin.safetensors").read_bytes()
    for content, message in [
        (b"", "not a fasttucker model"),
        (good[:-1], "cut short"),
        (good[:-1] + bytes([good[-1] ^ 1]), "checksum"),
        (good.replace(b'"version":"1"', b'"version":"9"'), "version 9"),
        (safetensors.numpy.save({"weight": np.ones(2)}), "not a fasttucker model"),
        (pickle.dumps(Touch(tmp_path / "ran")), "not a fasttucker model"),
    ]:
        with pytest.raises(ValueError, match=f"model.bin: .*{message}"):
            ft.Completer.load(saved(tmp_path, content, "model.bin"))
    assert not (tmp_path / "ran").exists()


def test_damaged_bytes_are_refused_or_change_nothing(tmp_path):
    path = VERSION_1 / "auto.safetensors"
    expected, refused = answers(ft.Completer.load(path)), 0
    for seed in range(100):
        try:
            loaded = ft.Completer.load(saved(tmp_path, damaged(path.read_bytes(), seed)))
        except ValueError:
            refused += 1
        else:
            assert answers(loaded) == expected
    assert refused > 80


def tamper(content, arrays, rng):
    """Change one array or one place in the JSON."""
    if rng.random() < 0.5:
        name = sorted(arrays)[rng.integers(len(arrays))]
        array = np.atleast_1d(arrays[name])
        changes = [array[:-1], array[..., :-1], array[None], array[::-1], array.astype(np.int8)]
        changes += [array.astype(np.float16), np.full(array.shape, 10**6).astype(array.dtype)]
        arrays[name] = changes[rng.integers(len(changes))]
        return
    places, stack = [], [content]
    while stack:
        node = stack.pop()
        for key in node if isinstance(node, dict) else range(min(len(node), 4)):
            places.append((node, key))
            stack += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = places[rng.integers(len(places))]
    node[key] = [None, -1, 0, 7, 10**12, 0.5, "x", [], {}, [[1]]][rng.integers(10)]


@pytest.mark.parametrize("model", ["auto", "kabin", "tgl"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_wrong_content_under_a_right_checksum_never_crashes(tmp_path, model):
    everything, refused = np.argwhere(np.ones((3, 2, 12))), 0
    for seed in range(80):
        content, arrays = saving.read_model(VERSION_1 / f"{model}.safetensors")
        tamper(content, arrays, np.random.default_rng(seed))
        saving.write_model(tmp_path / "model", content, arrays)
        try:
            loaded = ft.Completer.load(tmp_path / "model")
        except ValueError:
            refused += 1
        else:
            assert np.isfinite(loaded.pipeline.interval(everything)).all(), seed
    assert refused > 20
