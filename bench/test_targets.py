"""The headline cases, each with the least ratio that it should reach."""

import os

from bench.contest import contest
from bench.graph_jobs import gcn, knn, tgl_epoch
from bench.jobs import Job
from bench.workloads import real_or_generated

MILLION = 10**6
AVX2 = os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"  # As `--avx2` sets it.

test_tucker = contest(
    [
        Job("kabin", 5).fit(42 if AVX2 else 80),
        Job("kabin", 16).fit(18 if AVX2 else 12),
        Job("kabin", 32).fit(9 if AVX2 else 8),
        Job("kabin", 16, shape=(5000, 5000, 5000)).fit(5 if AVX2 else 3),
        *(Job("kabin", rank).module(1.5) for rank in (5, 16, 32)),
        Job("kabin", 5, 65536).module(12),
        Job("kabin", 16, 65536).module(8),
        Job("kabin", 5, MILLION).predict(6),
        Job("kabin", 16, MILLION).predict(10),
        Job("kabin", 16, MILLION).op(),
    ]
)
test_cp = contest(
    [Job("cp", 10).fit(32 if AVX2 else 40, epochs=40), Job("cp", 32).fit(12, epochs=40)]
)
MOVIELENS = real_or_generated("movielens_small", (610, 9724, 271), 100_836)
test_graphs = contest(
    [
        knn(5000, target=2.5),
        # Blocked torch is several times slower here.
        knn(70_817, target=3.5 if AVX2 else 2.5, peers=("faiss",)),
        gcn(5000, target=2 if AVX2 else 2.5),
        gcn(70_817, target=2 if AVX2 else 3),
        gcn(70_817, target=10, peer="PyG"),
        tgl_epoch(*MOVIELENS, 10, target=6 if AVX2 else 8),
    ]
)
