"""Compiled code on disk."""

import shutil
import sys

import pytest

from tests.processes import ROOT, output_of, start

# A kernel that compiles in a moment, with a plan and with a helper in another file.
PROBE = """
from fasttucker.kernels.cpu.runtime.jit import kernel
from fasttucker.kernels.cpu.probe_helper import offset

@kernel
def probe(plan):
    return plan.rank + offset()
"""
HELPER = (
    "from fasttucker.kernels.cpu.runtime.jit import helper\n@helper\ndef offset():\n    return {}\n"
)
CALL = """
    import sys
    from fasttucker.kernels.cpu.runtime.plan import Plan
    from fasttucker.kernels.cpu.probe import probe
    print([probe(Plan(rank=int(rank))) for rank in sys.argv[1:]], len(probe.stats.cache_misses))
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    shutil.copytree(ROOT / "fasttucker", tmp_path / "fasttucker", ignore=lambda *_: ["__pycache__"])
    folder = tmp_path / "fasttucker" / "kernels" / "cpu"
    (folder / "probe.py").write_text(PROBE)
    (folder / "probe_helper.py").write_text(HELPER.format(100))
    return folder


def test_two_processes_share_a_cache_and_an_upgrade_clears_it(tmp_path, install):
    racers = [start(CALL, *ranks, cwd=tmp_path) for ranks in ((1, 3, 5), (2, 4, 5))]
    assert [output_of(racer)[:15] for racer in racers] == ["[101, 103, 105]", "[102, 104, 105]"]
    assert output_of(start(CALL, 1, 2, 3, 4, 5, cwd=tmp_path)) == "[101, 102, 103, 104, 105] 0"
    (install / "knn.py").write_text("# The probe does not import this.")
    assert output_of(start(CALL, 1, cwd=tmp_path)) == "[101] 0"
    (install / "probe_helper.py").write_text(HELPER.format(2000))
    assert output_of(start(CALL, 1, cwd=tmp_path)) == "[2001] 1"


def test_an_entry_depends_on_the_functions_in_its_plan(tmp_path, install):
    (install / "probe.py").write_text(
        PROBE.replace("import offset", "")
        .replace("from fasttucker.kernels.cpu.probe_helper ", "")
        .replace("offset()", "plan.offset()")
    )
    call = CALL.replace("Plan(", "Plan(offset=offset, ").replace(
        "import sys", "import sys; from fasttucker.kernels.cpu.probe_helper import offset"
    )
    assert output_of(start(call, 1, cwd=tmp_path)) == "[101] 1"
    (install / "probe_helper.py").write_text(HELPER.format(2000))
    assert output_of(start(call, 1, cwd=tmp_path)) == "[2001] 1"


def test_damaged_entries_are_compiled_again(tmp_path, install):
    assert output_of(start(CALL, 1, 2, 3, cwd=tmp_path)) == "[101, 102, 103] 3"
    empty, cut, flipped = install.glob("__pycache__/probe.probe*.nbc")
    empty.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:5000])
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    assert output_of(start(CALL, 1, 2, 3, cwd=tmp_path)) == "[101, 102, 103] 3"
    assert output_of(start(CALL, 1, 2, 3, cwd=tmp_path)) == "[101, 102, 103] 0"


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's cache folder")
def test_a_read_only_install(tmp_path, install):
    # Permissions do not stop root, but a file in each cache folder's place does.
    (install / "__pycache__").touch()
    home = {"HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    assert output_of(start(CALL, 1, cwd=tmp_path, **home)) == "[101] 1"
    assert list((tmp_path / "home").rglob("*.nbc"))
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").touch()
    assert output_of(start(CALL, 1, cwd=tmp_path, **home)) == "[101] 1"
