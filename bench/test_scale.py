"""Full-size cases, which take several minutes and about 4 GB. Run with `--scale`."""

import functools

import numpy as np
import pytest

import fasttucker as ft
from bench.contest import CORES, OURS, Case, Entry, contest
from bench.graph_jobs import tgl_epoch
from bench.jobs import Job, short
from bench.workloads import CHUNK, draw_indices, generated

NETFLIX, ENTRIES = (480_189, 17_770, 2182), 10**8
_folder = None


@pytest.fixture(autouse=True)
def _temporary_folder(tmp_path_factory):
    global _folder
    _folder = _folder or tmp_path_factory.mktemp("entries")


@functools.cache
def _netflix_files():
    paths = _folder / "indices.npy", _folder / "values.npy"
    draw_indices(
        NETFLIX, ENTRIES, out=np.lib.format.open_memmap(paths[0], "w+", np.int32, (ENTRIES, 3))
    )
    values = np.lib.format.open_memmap(paths[1], "w+", np.float32, (ENTRIES,))
    for first in range(0, ENTRIES, CHUNK):
        part = values[first : first + CHUNK]
        np.random.default_rng(first).random(dtype=np.float32, out=part)
    return paths


def netflix():
    """One epoch over 1.6 GB of mapped entries, whose pages count towards the peak memory."""
    job = Job("kabin", 8, shape=NETFLIX, sparse=True)
    on_a_slice = job.module()

    def build(contender):
        entry = on_a_slice.build(contender)
        if contender != OURS:
            return entry

        def epoch():
            data = ft.Observations(*(np.load(p, "r") for p in _netflix_files()), NETFLIX, True)
            ft.fit(job.module_for(OURS), data, epochs=1, sparse=True, progress=False)

        _netflix_files()
        return Entry(epoch, ENTRIES, entry.evidence, job.fit(epochs=1).build(OURS).run)

    return Case("fit kabin, rank 8, Netflix's shape, 100M entries", build, on_a_slice.peers, 10)


def tenfold(interface, count):
    """Against ourselves on a tenth of the entries: twelve times the time is 0.83 of the rate."""

    def build(contender):
        shape = (20_000, 9000, 300)
        data = generated(shape, count if contender == OURS else count // 10)
        model = ft.KaBiN(shape, 8, seed=0)
        if interface == "fit":
            return Entry(lambda: ft.fit(model, data, epochs=1, progress=False), len(data))
        return Entry(lambda: model.requires_grad_(False)(data.indices), len(data))

    name = f"{interface}, {short(count)} entries against {short(count // 10)}"
    return Case(name, build, ("a tenth",), 0.83, thread_counts=[CORES])


def two_threads(case):
    name = f"{case.name}, {CORES} threads against one"
    return Case(name, lambda _: case.build(OURS), ("one thread",), 1.7, thread_counts=[1])


YELP = (70_817, 15_579, 108)
test_scale = contest(
    [
        netflix(),
        tgl_epoch(
            lambda: generated(YELP, 10**6, True), "70817×15579×108", 16, 15, thread_counts=[CORES]
        ),
        tenfold("fit", 10**7),
        tenfold("predict", 10**7),
        two_threads(Job("kabin", 5, 65536).fit()),
        two_threads(Job("kabin", 16, 65536).fit()),
        two_threads(Job("cp", 10, 65536).fit(epochs=8)),
        two_threads(Job("kabin", 16, 65536).op()),
    ]
)
