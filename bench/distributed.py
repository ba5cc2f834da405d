"""Where a second process pays: `torchrun --nproc-per-node 2 -m bench.distributed`.

Each process has one thread. The ratio is the team's entries a second to those of one process alone.
"""

import time

import torch
from torch import distributed

from bench.jobs import Job, training_step


def seconds_per_step(job, parallel):
    model, batch = job.module_for("ours"), job.batches()[0]
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if parallel else model
    step, times = training_step(wrapped, "ours", job.sparse), []
    for _ in range(12):
        distributed.barrier()
        start = time.perf_counter()
        step(*batch)
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


if __name__ == "__main__":
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    large = {"shape": (480_189, 17_770, 2182)}
    for rank, options in ((16, {}), (8, large), (8, large | {"sparse": True})):
        for batch in (1024, 8192, 65536, 524_288):
            job = Job("kabin", rank, batch, **options)
            ratio = (
                distributed.get_world_size()
                * seconds_per_step(job, False)
                / seconds_per_step(job, True)
            )
            if distributed.get_rank() == 0:
                print(f"{job.module().name}: {ratio:.2f}x")
    distributed.destroy_process_group()
