"""The headline cases, each with the least ratio that it should reach."""

from bench.contest import contest
from bench.graph_jobs import gcn, knn, tgl_epoch
from bench.jobs import Job
from bench.workloads import real_or_generated

MILLION = 10**6

test_tucker = contest(
    [
        Job("kabin", 5).fit(80),
        Job("kabin", 16).fit(12),
        Job("kabin", 32).fit(8),
        Job("kabin", 16, shape=(5000, 5000, 5000)).fit(3),
        Job("kabin", 5).module(1.3),
        Job("kabin", 5, 65536).module(12),
        Job("kabin", 16, 65536).module(8),
        Job("kabin", 5, MILLION).predict(6),
        Job("kabin", 16, MILLION).predict(10),
        Job("kabin", 16, MILLION).op(),
    ]
)
test_cp = contest([Job("cp", 10).fit(40, epochs=40), Job("cp", 32).fit(12, epochs=40)])
test_graphs = contest(
    [
        knn(5000, target=2.5),
        knn(70_817, target=2.5, peers=("faiss",)),  # Blocked torch is several times slower here.
        gcn(5000, target=2.5),
        gcn(70_817, target=3),
        gcn(70_817, target=10, peer="PyG"),
        tgl_epoch(*real_or_generated("movielens_small", (610, 9724, 271), 100_836), 10, target=8),
    ]
)
