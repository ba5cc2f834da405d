"""`python -m bench.gpu`, as far as it runs without a GPU."""

import time

import pytest

from bench.contest import OURS, Case
from bench.gpu import cases, report
from bench.gpu.measure import measure
from fasttucker.kernels.gpu import tucker

CRASHING_WORKER = """
import json, os, sys
for case in range(int(sys.argv[1]), 3):
    print(json.dumps({"case": case, "contender": "ours", "error": "crashed"}), flush=True)
    if case == 1:
        print("device fault", flush=True)
        os._exit(1)
    for contender, seconds in ("ours", 1e-8), ("naive", 9e-8), ("contracted", 3e-8):
        print(json.dumps({"case": case, "contender": contender, "seconds": seconds}))
"""


def test_the_benchmarks_go_on_past_a_crash():
    results, logs = report.run_benchmarks(3, time.monotonic() + 600, ("-c", CRASHING_WORKER))
    listed = [
        Case(name, None, ("naive", "contracted"), target)
        for name, target in zip("abcd", (2, 2, 4, 2), strict=True)
    ]
    assert report.describe_benchmarks(listed, [*results, {}]).splitlines()[2:6] == [
        "| a | 10.2 | 3.00x | contracted | 2x: met |",
        "| b |  |  |  | failed |",
        "| c | 10.2 | 3.00x | contracted | 4x: missed |",
        "| d |  |  |  | not run |",
    ]
    assert ["device fault" in log for log in logs] == [True]


def test_a_captured_call_does_not_hide_a_slow_eager_one():
    times = {"ours": 8e-8, "ours graphed": 1e-8, "CSR": 4e-8, "CSR graphed": 3e-8}
    case = Case("layer", None, tuple(times)[1:], 2)
    records = {name: {"seconds": seconds} for name, seconds in times.items()}
    assert report.describe_benchmarks([case], [records]).splitlines()[2:4] == [
        "| layer, captured | 10.2 | 3.00x | CSR graphed | 2x: met |",
        "| layer, eager | 81.9 | 0.50x | CSR | 1x: missed |",
    ]


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_the_designs_are_timed_on_both_sides_of_each_limit(backend, monkeypatch):
    chosen = {}

    def note(device, kind, rank, shape=cases.TAXI, count=10**6, batch=None, **options):
        is_fit = "epochs" in options
        count = (batch or cases.BATCH) if is_fit else count
        return type(tucker.design_for(shape, (rank,) * 3, count, "tf32x3", True, is_fit)).__name__

    for name in ("op", "training"):
        monkeypatch.setattr(cases, name, note)
    monkeypatch.setattr(cases, "choice", lambda ours, *designs: (ours.lower(), designs))
    for ours, designs in cases._choices("cpu"):
        assert ours in designs
        chosen.setdefault(designs, set()).add(ours)
    del chosen["scalar", "grouped"]  # Past its limit the scalar design spills, and is not timed.
    assert all(found == set(designs) for designs, found in chosen.items())


def test_a_child_stops_at_the_deadline():
    status, _ = report.run_child(["-c", "import time; time.sleep(600)"], time.monotonic())
    assert status != 0


def briefly(device, kind, epochs=1, sparse=False):
    return cases.training(device, kind, 3, 1, (4, 5, 12), 16, 16, epochs, sparse)


@pytest.mark.parametrize(
    "build",
    [
        lambda device: briefly(device, "kabin"),
        lambda device: briefly(device, "kabin", sparse=True),
        lambda device: briefly(device, "cp", epochs=0),
        lambda device: briefly(device, "costco"),
        lambda device: briefly(device, "tgl"),
        lambda device: cases.choice(briefly(device, "kabin"), "grouped"),
        lambda device: cases.op(device, "kabin", 3, (9, 9, 9), 1, count=100),
        lambda device: cases.knn(device, 50),
        lambda device: cases.gcn(device, 50, hubs=1),
    ],
)
def test_the_eager_contenders_agree(device, build):
    case = build(device)
    ours = case.build(OURS)
    ours.run()
    case.evidence = ours.evidence
    for peer in case.peers:
        assert "graphed" in peer or measure(case, peer, lambda: None) > 0
