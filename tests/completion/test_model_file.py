import copy
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import fasttucker as ft
from fasttucker.completion.options import MODELS
from fasttucker.completion.persistence import model_file
from tests.completion.model_files.make import (
    FOLDER,
    answers,
    description,
    fitted,
    table,
)
from tests.io.forms import saved

VERSION_1 = FOLDER / "version1"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.safetensors")), ids=lambda x: str(x)[-36:])
def test_released_files_keep_their_predictions_intervals_labels_and_report(path, tmp_path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    ft.Completer.load(path).save(tmp_path / "again")
    for file in (path, tmp_path / "again"):
        found = description(ft.Completer.load(file))
        # Blank rows at the end are forecast, by rules that no file holds.
        answers, old = np.array(found.pop("answers")), np.array(expected["answers"])
        ends = path.parent.name != "version1" and path.stem in ("positions", "columns", "calendar")
        np.testing.assert_allclose(answers, old, rtol=0.02, atol=1e-5)
        kept = slice(-1 if ends else None)
        np.testing.assert_allclose(answers[:, kept], old[:, kept], rtol=1e-4, atol=1e-5)
        assert found == {key: expected[key] for key in ("labels", "report")}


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


def test_every_damaged_byte_of_the_content_is_refused(tmp_path):
    good = (VERSION_1 / "auto.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(good[:8], "little")
    in_json = range(good.index(b"pipeline"), good.index(b"sweeps"), 211)
    for at in [*in_json, *range(header_end, len(good), 97)]:
        spoilt = good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]
        with pytest.raises(ValueError, match=r"checksum|not a fasttucker model"):
            ft.Completer.load(saved(tmp_path, spoilt))


@pytest.mark.parametrize("model", ["auto", "kabin"])
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_used_or_loaded_completer_can_be_copied(model, copier):
    for completer in (fitted(model), ft.Completer.load(VERSION_1 / f"{model}.safetensors")):
        expected = answers(completer)
        assert answers(copier(completer)) == expected


def tamper(state, rng):
    """Change one array or one place in the JSON."""
    places, stack = [], [state]
    while stack:
        node = stack.pop()
        for key in node if isinstance(node, dict) else range(min(len(node), 4)):
            places.append((node, key))
            stack += [node[key]] if isinstance(node[key], dict | list) else []
    node, key = places[rng.integers(len(places))]
    if isinstance(node[key], np.ndarray):
        array = np.atleast_1d(node[key])
        changes = [array[:-1], array[..., :-1], array[None], array[::-1], array.astype(np.int8)]
        changes += [array.astype(np.float16), np.full(array.shape, 10**6).astype(array.dtype)]
    else:
        changes = [None, -1, 0, 7, 10**12, 0.5, "x", [], {}, [[1]]]
    node[key] = changes[rng.integers(len(changes))]


@pytest.mark.parametrize("model", ["auto", "kabin", "tgl"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_wrong_content_under_a_right_checksum_never_crashes(tmp_path, model):
    everything, outcomes = np.argwhere(np.ones((3, 2, 12))), set()
    for seed in range(80):
        state = model_file.read_model(VERSION_1 / f"{model}.safetensors")
        tamper(state, np.random.default_rng(seed))
        model_file.write_model(tmp_path / "model", state)
        try:
            loaded = ft.Completer.load(tmp_path / "model")
        except ValueError as error:
            assert str(error).startswith(f"{tmp_path / 'model'}: ")
            outcomes.add("refused")
        else:
            assert np.isfinite(loaded.predictor.answer(everything, 0.9)).all(), seed
            outcomes.add("harmless")
    assert outcomes == {"refused", "harmless"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: state["predictor"]["known"]["data"][0].fill(12),
        lambda state: state["predictor"]["known"]["data"][1].fill(np.inf),
        lambda state: state["predictor"].update(shape=[3, 2, 13]),
        lambda state: state["axes"].pop(),
        lambda state: state["options"].update(model="os.system"),
    ],
)
def test_parts_that_do_not_belong_together_are_refused(tmp_path, spoil):
    state = model_file.read_model(VERSION_1 / "auto.safetensors")
    spoil(state)
    model_file.write_model(tmp_path / "model", state)
    with pytest.raises(ValueError, match=r"damaged|must be|disagree"):
        ft.Completer.load(tmp_path / "model")
