import pytest

from fasttucker import ops, selfcheck
from fasttucker.cli import main


def run_doctor(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["doctor"])
    return stop.value.code, capsys.readouterr().out


def test_a_sound_installation_passes(capsys):
    status, out = run_doctor(capsys)
    assert status == 0, out
    assert all(word in out for word in ("numba", "vectors", "threads", "cache", "Gibbs"))


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [(lambda x: 1.01 * x, "MISMATCH"), (lambda x: x * 0 / 0, "MISMATCH"), (None, "FAILED")],
)
def test_a_faulty_kernel_fails(capsys, monkeypatch, fault, verdict):
    sound, first_two = ops.tucker_dot, list(selfcheck.checks("cpu"))[:2]
    monkeypatch.setattr(ops, "tucker_dot", lambda *arguments: fault(sound(*arguments)))
    monkeypatch.setattr(selfcheck, "checks", lambda device: first_two * (device == "cpu"))
    status, out = run_doctor(capsys)
    assert (status, verdict in out, "1 of 2 checks passed" in out) == (1, True, True)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_the_checks_for_a_gpu_pass_under_the_interpreter(backend):
    for name, check in selfcheck.checks("cuda"):
        assert selfcheck.largest_error(check("cpu")) < 1e-5, name
