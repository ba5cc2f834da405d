"""Compile and launch what the real launchers ask for, on a GPU that is not there.

    python -m tests.kernels.gpu.offline 90 tucker-5 knn-16-10

prints a line of JSON for each kernel. Without cases it takes every rank from 5 to 32. It needs a
process in which the interpreter is off.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton

from fasttucker.kernels.gpu import cp, gcn, knn, replay, training, tucker
from fasttucker.kernels.spec import LOSSES, Score, StepSettings
from tests.kernels.gpu.driver import StandIn

SIZES = (30, 30, 1464, 7, 200, 64)
EVERY_RANK = [f"tucker-{rank}{job}" for rank in range(5, 33) for job in ("", "-fit")]
DTYPES = {"f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16}


def run_op(family, ranks, flags, dtype):
    sizes = [1024 if flags & {"large", "direct"} else size for size in SIZES]
    factors = [
        torch.zeros(size, rank, dtype=dtype) for size, rank in zip(sizes, ranks, strict=False)
    ]
    indices = None if "direct" in flags else torch.zeros(1024, len(ranks), dtype=torch.int64)
    grad = torch.zeros(1024, dtype=dtype)
    if family == "cp":
        cp.forward(factors, indices)
        cp.backward(grad, factors, indices, [True] * len(ranks))
    else:
        core = torch.zeros(ranks, dtype=dtype)
        tucker.forward(factors, core, indices, grad[:1])
        tucker.backward(grad, factors, core, indices, [True] * (len(ranks) + 2))


def run_fit(family, ranks, flags, dtype):
    def parameter(*shape):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    factors = tuple(map(parameter, SIZES, ranks))
    if family == "cp":
        row_biases = tuple(parameter(len(factor)) for factor in factors if "biases" in flags)
        score = Score("cp", factors, row_biases, nonnegative="biases" in flags)
    else:
        score = Score("tucker", factors, shared=(parameter(*ranks), parameter(1)))
    batch_size = 65536 if "big" in flags else 1024
    settings = StepSettings(
        batch_size,
        lr=1e-3,
        l2=0.0,
        loss=next(iter(flags & set(LOSSES)), "mse"),
        loss_scale=1.0,
        smoothness=(float("smooth" in flags), *[0.0] * (len(ranks) - 1)),
        sparse="sparse" in flags,
        shuffle=False,
        seed=0,
    )
    indices = np.zeros((batch_size, len(ranks)), np.int32)
    values = np.ones((batch_size, 2) if "weights" in flags else batch_size)
    training.replayer_for = replay.Replayer
    trainer = training.FusedTrainer(score, indices, values, settings)
    for epoch in range(3 if "replay" in flags else 1):
        trainer.run_epoch(epoch)


def run_gcn(width, out_width, dtype):
    graph = torch.arange(257), torch.zeros(256, dtype=torch.int32), torch.ones(256, dtype=dtype)
    h, weight = torch.zeros(256, width, dtype=dtype), torch.zeros(width, out_width, dtype=dtype)
    output = gcn.propagate(*graph, h, weight, True)
    gcn.backward(output, *graph, h, weight, output, (True, True))


def run_case(case):
    """A name, then sizes and flags: "tucker-4-9-33-f64", "cp-10-fit-huber", "gcn-16-16"."""
    name, *words = case.split("-")
    numbers = [int(word) for word in words if word.isdigit()]
    flags = set(words)
    dtype = next((DTYPES[word] for word in words if word in DTYPES), torch.float32)
    torch.use_deterministic_algorithms("deterministic" in flags)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if "tf32" in flags else "ieee"
    if name == "knn":
        knn.nearest_neighbors(torch.zeros(256, numbers[0], dtype=dtype), numbers[1])
    elif name == "gcn":
        run_gcn(*numbers, dtype)
    else:
        ranks = numbers * 3 if len(numbers) == 1 else numbers
        (run_fit if "fit" in flags else run_op)(name, ranks, flags, dtype)


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "kernel": kernel.name,
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "asserts": "__assertfail" in kernel.asm["ptx"],
        "tensor_cores": sorted(
            set(re.findall(r"(w?g?mma)\.\S*?(m\d+n\d+k\d+)", kernel.asm["ptx"]))
        ),
    }


def main(architecture, cases):
    driver = StandIn(architecture)
    for case in cases:
        driver.kernels.clear()
        driver.calls.clear()
        run_case(case)
        calls = {"driver_calls": driver.calls} if "replay" in case else {}
        for kernel in dict.fromkeys(driver.kernels):
            print(json.dumps({"case": case, **describe(kernel), **calls}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or EVERY_RANK)
