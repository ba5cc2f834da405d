"""Where a kernel's threads come from."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from fasttucker.kernels.cpu.runtime import team
from tests.processes import output_of, start
from tests.test_manners import fit_and_predict

GNU_OPENMP = list(Path(torch.__file__).parent.glob("lib/libgomp*.so*"))
needs_openmp = pytest.mark.skipif(not GNU_OPENMP, reason="this torch brings no GNU OpenMP")


def test_python_threads_give_the_same_bits(threads, monkeypatch):
    """As on macOS and Windows."""
    results = []
    for count in (1, 3):
        threads(count)
        results.append(fit_and_predict(0))
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(team, "_find_openmp", team._find_openmp.__wrapped__)
    assert not team.openmp()
    np.testing.assert_equal(results, [fit_and_predict(0)] * 2)


@needs_openmp
def test_torch_joins_the_team_that_began_without_it():
    code = """
        import sys, threading
        from tests.kernels.cpu.runtime.probe import members, threads_alive
        print(members(), threading.active_count(), "torch" in sys.modules)
        before = threads_alive()
        import torch
        torch.set_num_threads(3)
        alive = threads_alive()
        torch.ones(10**6).exp()
        print(members(), threads_alive() - alive)
    """
    assert output_of(start(code, OMP_NUM_THREADS="3")).split() == ["3", "1", "False", "3", "0"]


@needs_openmp
def test_a_child_forked_before_the_first_import():
    code = """
        import os, signal, torch
        torch.set_num_threads(2)
        torch.ones(10**6).exp()
        if not os.fork():
            signal.alarm(200)
            from tests.kernels.cpu.runtime.probe import members
            os._exit(members())
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert output_of(start(code)) == "2"


@needs_openmp
def test_a_preloaded_openmp_gets_no_second_team(tmp_path):
    """A renamed copy stands in for another runtime, such as Intel's libiomp5."""
    other = tmp_path / "libother.so"
    other.write_bytes(GNU_OPENMP[0].read_bytes().replace(b"libgomp", b"libxomp"))
    code = """
        import torch
        from tests.kernels.cpu.runtime.probe import members, threads_alive
        torch.set_num_threads(1)
        members()
        torch.set_num_threads(3)
        torch.ones(10**6).exp()
        alive = threads_alive()
        print(members(), threads_alive() - alive)
    """
    assert output_of(start(code, LD_PRELOAD=str(other))) == "3 0"


def test_short_jobs_run_alone_while_the_machine_is_busy():
    contention = team._Contention()
    contention.last_seconds = {"short": 1e-4, "long": 0.1}
    contention.note_team(elapsed=0.1, received=0.095, now=1.0)
    assert not contention.forbids_team("short", 1.0)
    contention.note_team(elapsed=0.1, received=0.05, now=2.0)
    found = [contention.forbids_team(plan, 2.1) for plan in ("short", "long", "new")]
    assert found == [True, False, False]
    assert not contention.forbids_team("short", 3.0)
