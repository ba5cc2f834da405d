"""Compile and launch what the real launchers ask for, on a GPU that is not there.

    python -m tests.kernels.gpu.offline 90 tucker-5 knn-16-10

prints a line of JSON for each kernel. Without cases it takes every rank from 5 to 32. It needs a
process in which the interpreter is off.
"""

import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import triton

import fasttucker as ft
from fasttucker.kernels.gpu import cp, gcn, knn, network, replay, training, tucker
from fasttucker.kernels.spec import LOSSES, GraphSchedule, StepSettings
from tests.kernels.gpu.driver import StandIn

SIZES = (30, 30, 1464, 7, 200, 64)
EVERY_RANK = [
    f"tucker-{rank}{job}"
    for rank in range(5, 33)
    for job in ("", "-big", "-big-large", "-fit", "-fit-big")
]
DTYPES = {"f64": torch.float64, "bf16": torch.bfloat16, "f16": torch.float16}
MODELS = {"tucker": "KaBiN", "cp": "CP", "tgl": "TGL"}
MODELS |= {name.lower(): name for name in ("NCF", "NeuMF", "CoSTCo")}


def model_for(name, ranks, flags, count, dtype):
    sizes = [count if flags & {"large", "direct"} else size for size in SIZES[: len(ranks)]]
    options = {"biases": True, "nonnegative": True} if "biases" in flags else {}
    return getattr(ft, MODELS[name])(sizes, ranks, seed=0, **options).to(dtype)


def run_op(score, flags, count):
    factors = [factor.detach() for factor in score.factors]
    indices = None if "direct" in flags else torch.zeros(count, len(factors), dtype=torch.int64)
    grad = factors[0].new_zeros(count)
    needs = [True] * len(score.parameters)
    if score.family == "cp":
        cp.forward(factors, indices)
        cp.backward(grad, factors, indices, needs)
    elif score.family == "network":
        network.forward(score.structure, score.parameters, indices)
        network.backward(grad, score.structure, score.parameters, indices, needs)
    else:
        core, bias = score.shared
        squashed = tucker.forward(factors, core, indices, bias, True)
        tucker.backward(grad, factors, core, indices, needs, squashed)


def run_fit(score, flags, count):
    order = len(score.factors)
    settings = StepSettings(
        count,
        lr=1e-3,
        l2=0.0,
        loss=next(iter(flags & set(LOSSES)), "mse"),
        loss_scale=1.0,
        smoothness=(float("smooth" in flags), *[0.0] * (order - 1)),
        sparse="sparse" in flags,
        shuffle=False,
        seed=0,
    )
    if score.graphs:
        graphs = [graph_of(len(factor), flags, factor.dtype) for factor in score.factors]
        score = dataclasses.replace(score, graphs=GraphSchedule(lambda: graphs, None))
    indices = np.zeros((count, order), np.int32)
    values = np.ones((count, 2) if "weights" in flags else count)
    replay._has_graphs = lambda place: True
    trainer = training.FusedTrainer(score, indices, values, settings)
    for epoch in range(2 if "replay" in flags else 1):
        trainer.run_epoch(epoch)


def graph_of(rows, flags, dtype):
    starts = torch.arange(rows + 1) * (200 if "hubs" in flags else 1)
    edges = int(starts[-1])
    return starts, torch.zeros(edges, dtype=torch.int32), torch.ones(edges, dtype=dtype)


def run_gcn(width, out_width, flags, dtype):
    graph = graph_of(256, flags, torch.promote_types(dtype, torch.float32))
    h = torch.zeros(256, width, dtype=dtype)
    weight = torch.zeros(width, out_width, dtype=dtype)
    output = gcn.propagate(*graph, h, weight, True)
    gcn.backward(output, *graph, h, weight, output, (True, True))


def run_case(case):
    """A name, then sizes and flags: "tucker-4-9-33-f64", "cp-10-fit-huber", "gcn-16-16".

    A "big" batch has 2¹⁸ entries and not 1,024. With "large", no mode has fewer rows.
    """
    name, *words = case.split("-")
    numbers = [int(word) for word in words if word.isdigit()]
    flags = set(words)
    dtype = next((DTYPES[word] for word in words if word in DTYPES), torch.float32)
    count = 2**18 if "big" in flags else 1024
    torch.use_deterministic_algorithms("deterministic" in flags)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if "tf32" in flags else "ieee"
    if name == "knn":
        knn.nearest_neighbors(torch.zeros(count, numbers[0], dtype=dtype), numbers[1])
    elif name == "gcn":
        run_gcn(*numbers, flags, dtype)
    else:
        ranks = numbers * 3 if len(numbers) == 1 else numbers
        score = model_for(name, ranks, flags, count, dtype).fused_score()
        (run_fit if "fit" in flags else run_op)(score, flags, count)


def describe(kernel):
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "kernel": kernel.name.strip("_").removesuffix("_kernel"),
        "registers": int(registers),
        "spilled_bytes": int(stack),
        "shared_bytes": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "vector_atomics": bool(re.search(r"(atom|red)\.\S*v4\.f32", kernel.asm["ptx"])),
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
