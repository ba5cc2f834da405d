import os
import socket
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import fasttucker as ft
from tests.cases import SHAPE, random_indices
from tests.processes import ROOT, output_of, start


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
@pytest.mark.parametrize("sparse", [False, True])
def test_two_processes_match_one(tmp_path, sparse):
    indices, values = random_indices(SHAPE, 120).int(), torch.linspace(0, 1, 120)
    np.save(tmp_path / "indices", indices)
    np.save(tmp_path / "values", values)

    model = ft.KaBiN(SHAPE, 3, seed=0, sparse=sparse)
    tables = torch.optim.SparseAdam if sparse else torch.optim.Adam
    optimizers = tables(model.factors.parameters()), torch.optim.Adam([model.core, model.bias])
    for epoch in range(3):
        for first in np.random.default_rng(epoch).permutation([0, 20, 40]):
            both = [*range(first, first + 20), *range(60 + first, 80 + first)]
            model.zero_grad()
            torch.nn.functional.mse_loss(model(indices[both]), values[both]).backward()
            for optimizer in optimizers:
                optimizer.step()

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    options = ["--shape", *SHAPE, "--rank", 3, "--epochs", 3, "--batch-size", 20]
    script = [ROOT / "examples" / "distributed.py", tmp_path, *options, *["--sparse"] * sparse]
    code = "from torch.distributed.run import main; main()"
    output_of(start(code, *launcher, *script, GLOO_SOCKET_IFNAME="lo"))
    trained = safetensors.torch.load_file(os.fspath(tmp_path / "model.safetensors"))
    torch.testing.assert_close(trained, dict(model.state_dict()), atol=1e-6, rtol=1e-5)
