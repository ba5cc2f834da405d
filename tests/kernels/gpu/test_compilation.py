"""Every kernel compiles for A100 and H100 without a GPU, and spills no register at ranks 5 to 32.

The interpreter accepts code that the compiler rejects.
`python -m tests.kernels.gpu.offline` sweeps more.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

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
    "tucker-17-fit-smooth",
    "knn-16-10",
    "gcn-16-16",
]
SPILL_FREE = {
    80: [
        *ON_BOTH,
        "cp-32",
        "cp-10-fit-biases-sparse-poisson",
        "tucker-8-direct-bf16",
        "cp-5-fit-mae",
    ],
    90: [
        *ON_BOTH,
        "cp-10-large-f16",
        "cp-32-fit-huber",
        "tucker-12-deterministic-tf32",
        "tucker-7-fit-cauchy",
    ],
}
OTHERS = {
    80: ["tucker-1-100-f64", "knn-100-70-f64", "gcn-100-7-bf16"],
    90: ["tucker-2-3-2-3-4-40-large", "tucker-9-9-fit-f64", "gcn-64-64-f64"],
}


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
