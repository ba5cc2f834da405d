"""`python -m bench.gpu`, as far as it runs without a GPU."""

import time

import pytest

from bench.contest import OURS, Case
from bench.gpu import cases, report
from bench.gpu.measure import measure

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
        "| a | 10.2 | 9.0x | 3.0x | contracted | 2x: met |",
        "| b |  |  |  |  | failed |",
        "| c | 10.2 | 9.0x | 3.0x | contracted | 4x: missed |",
        "| d |  |  |  |  | not run |",
    ]
    assert ["device fault" in log for log in logs] == [True]


def test_a_child_stops_at_the_deadline():
    status, _ = report.run_child(["-c", "import time; time.sleep(600)"], time.monotonic())
    assert status != 0


@pytest.mark.parametrize(
    "build",
    [
        lambda device: cases.training(device, "kabin", 3, 1, steps=2),
        lambda device: cases.training(device, "kabin", 3, 1, steps=2, sparse=True),
        lambda device: cases.training(device, "cp", 3, 1, steps=2, fused=False),
        lambda device: cases.op(device, "kabin", 3, (9, 9, 9), 1, count=100),
        lambda device: cases.knn(device, 50),
        lambda device: cases.gcn(device, 50, hubs=1),
    ],
)
def test_the_eager_contenders_agree(device, monkeypatch, build):
    monkeypatch.setattr(cases, "BATCH", 16)
    case = build(device)
    ours = case.build(OURS)
    ours.run()
    case.evidence = ours.evidence
    for peer in case.peers:
        assert "graphed" in peer or measure(case, peer, lambda: None) > 0
