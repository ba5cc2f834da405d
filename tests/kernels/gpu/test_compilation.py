"""Every kernel compiles for A100 and H100, and reaches the driver with the arguments it was given.

The interpreter accepts code that the compiler rejects, and does not use Triton's launcher.
`python -m tests.kernels.gpu.offline` sweeps more.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fasttucker.kernels.gpu.launch import launch
from tests.kernels.gpu.driver import USER_STREAM

# Every card from Ampere on lets a program have this much.
SHARED_MEMORY = 99 * 1024
MMA = ["mma", "m16n8k8"]
# What the kernels that were timed on an H100 compile to: matrix instructions, and vector atomics.
TIMED = {
    "tucker-5-big": {"scalar_forward": ([], False), "scalar_backward": ([], False)},
    "tucker-32-big": {"slices": ([MMA], True), "grouped": ([MMA], True)},
    "tucker-32-fit": {"stage": ([], False), "grouped": ([MMA], True), "adam": ([], False)},
    "tucker-32-big-large": {
        "pack": ([], False),
        "dense_rows": ([["wgmma", "m64n128k8"]], True),
        "dense_finish": ([], False),
        "dense_core": ([["wgmma", "m64n32k8"]], True),
    },
    "ncf-16-fit": {"network": ([MMA, ["wgmma", "m64n64k8"]], True)},
    "tgl-16-fit-hubs": {"spans": ([], False), "rows": ([MMA], False), "cp": ([], True)},
    "knn-16-10": {"neighbors": ([MMA], False)},
}
SPILL_FREE = {
    80: [
        "tucker-5-fit-smooth-cauchy",
        "tucker-8-big-bf16",
        "tucker-12-direct-deterministic-tf32",
        "cp-10-fit-biases-sparse-poisson",
        "cp-5-fit-quantile-weights-replay",
        "gcn-16-16",
    ],
    90: [*TIMED, "costco-16-fit-logistic", "cp-32-big-f16", "cp-32-fit-huber-replay"],
}
OTHERS = {
    80: ["tucker-1-100-f64", "neumf-3-f64", "knn-100-70-f64", "gcn-100-7-bf16"],
    90: ["tucker-2-3-2-3-4-40-large", "tucker-9-9-fit-f64-mae", "gcn-64-64-f64"],
}
# Triton 3.9 keeps four of this kernel's values on the stack. Triton 3.6 keeps none.
ALLOWED_SPILLS = {"scalar_backward": 16}
OWN_STREAM, GRAPH, READY = 0x57 << 32, 0x67 << 32, 0xE7 << 32  # As libcuda.c hands them out.
STAGE = ("launch", USER_STREAM, 0)
TWO_EPOCHS = [
    STAGE,
    ("create stream", 0, True),
    ("begin capture", OWN_STREAM, True),
    *[("launch", OWN_STREAM, 0)] * 2,
    ("end capture", OWN_STREAM, 0),
    ("instantiate", GRAPH, 0),
    ("destroy graph", GRAPH, 0),
    ("destroy stream", OWN_STREAM, 0),
    ("replay", READY, USER_STREAM),
    STAGE,
    ("replay", READY, USER_STREAM),
    ("destroy ready", READY, 0),
]


def compiled(architecture, cases):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.gpu.offline", str(architecture), *cases],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    return kernels


@pytest.mark.parametrize("architecture", [80, 90])
def test_offline_compilation(architecture):
    kernels = compiled(architecture, SPILL_FREE[architecture] + OTHERS[architecture])
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY, kernel
        if kernel["case"] in SPILL_FREE[architecture]:
            assert kernel["spilled_bytes"] <= ALLOWED_SPILLS.get(kernel["kernel"], 0), kernel
        assert ["wgmma", "m64n8k8"] not in kernel["tensor_cores"], kernel
    for case in {kernel["case"] for kernel in kernels}:
        is_indexed_op = not {"fit", "direct", "knn", "gcn"} & set(case.split("-"))
        assert sum(k["asserts"] for k in kernels if k["case"] == case) == is_indexed_op, case
    (replayed, *_) = (kernel["driver_calls"] for kernel in kernels if "replay" in kernel["case"])
    assert [tuple(call) for call in replayed] == TWO_EPOCHS
    on_hopper = [kind for kernel in kernels for kind, _ in kernel["tensor_cores"] if kind != "mma"]
    assert bool(on_hopper) == (architecture == 90)
    for case, expected in TIMED.items() if architecture == 90 else ():
        # Of a kernel's two passes, the backward one comes last.
        found = {k["kernel"]: k for k in kernels if k["case"] == case}
        for name, instructions in expected.items():
            assert (found[name]["tensor_cores"], found[name]["vector_atomics"]) == instructions


def test_a_missing_compiler_is_named(monkeypatch):
    class Unbuildable:
        fn = None

        def warmup(self, *arguments, **options):
            raise FileNotFoundError

    monkeypatch.setattr("triton.JITFunction", Unbuildable)
    with pytest.raises(FileNotFoundError):
        launch(Unbuildable(), (1,), torch.zeros(1), (), ())
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: "nowhere")
    with pytest.raises(OSError, match=r"a C compiler \(no-such.*and Python's headers"):
        launch(Unbuildable(), (1,), torch.zeros(1), (), ())
