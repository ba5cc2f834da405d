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
KERNELS = (
    "forward",
    "backward",
    "slopes",
    "step",
    "smoothness",
    "adam",
    "neighbors",
    "spans",
    "rows",
)
ON_BOTH = [
    "tucker-5",
    "tucker-16",
    "tucker-32",
    "tucker-5-fit",
    "tucker-17-fit-smooth-cauchy",
    "knn-16-10",
    "gcn-16-16",
]
SPILL_FREE = {
    80: [
        *ON_BOTH,
        "cp-32",
        "cp-10-fit-biases-sparse-poisson",
        "tucker-8-direct-bf16",
        "cp-5-fit-quantile-weights-replay",
    ],
    90: [
        *ON_BOTH,
        "cp-10-large-f16",
        "cp-32-fit-huber-replay",
        "tucker-12-deterministic-tf32",
        "tucker-7-fit-logistic-weights",
    ],
}
OTHERS = {
    80: ["tucker-1-100-f64", "knn-100-70-f64", "gcn-100-7-bf16"],
    90: ["tucker-2-3-2-3-4-40-large", "tucker-9-9-fit-f64-mae", "gcn-64-64-f64"],
}
OWN_STREAM, GRAPH, READY = 0x57 << 32, 0x67 << 32, 0xE7 << 32  # As libcuda.c hands them out.
THREE_EPOCHS = [
    *[("launch", USER_STREAM, 0)] * 2,
    ("create stream", 0, True),
    ("begin capture", OWN_STREAM, True),
    *[("launch", OWN_STREAM, 0)] * 2,
    ("end capture", OWN_STREAM, 0),
    ("instantiate", GRAPH, 0),
    ("destroy graph", GRAPH, 0),
    ("destroy stream", OWN_STREAM, 0),
    *[("replay", READY, USER_STREAM)] * 2,
    ("destroy ready", READY, 0),
]


@pytest.mark.parametrize("architecture", [80, 90])
def test_offline_compilation(architecture):
    cases = SPILL_FREE[architecture] + OTHERS[architecture]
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
    assert {kernel["kernel"] for kernel in kernels} == {f"_{name}_kernel" for name in KERNELS}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_MEMORY, kernel
        assert not kernel["spilled_bytes"] or kernel["case"] in OTHERS[architecture], kernel
        checks_indices = kernel["kernel"] == "_forward_kernel" and "direct" not in kernel["case"]
        assert kernel["asserts"] == checks_indices, kernel
        assert kernel["tensor_cores"] or kernel["case"] not in ("tucker-16", "tucker-32"), kernel
        assert ["wgmma", "m64n8k8"] not in kernel["tensor_cores"], kernel
    (replayed, *_) = (kernel["driver_calls"] for kernel in kernels if "replay" in kernel["case"])
    assert [tuple(call) for call in replayed] == THREE_EPOCHS
    on_hopper = [kind for kernel in kernels for kind, _ in kernel["tensor_cores"] if kind != "mma"]
    assert bool(on_hopper) == (architecture == 90)


def test_a_missing_compiler_is_named(monkeypatch):
    class Unbuildable:
        def __getitem__(self, grid):
            raise FileNotFoundError

    with pytest.raises(FileNotFoundError):
        launch(Unbuildable(), (1,), torch.zeros(1))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: "nowhere")
    with pytest.raises(OSError, match=r"a C compiler \(no-such.*and Python's headers"):
        launch(Unbuildable(), (1,), torch.zeros(1))
