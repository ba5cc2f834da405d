import os
import sys

import pytest

from fasttucker.kernels.cpu.runtime import threads
from tests.processes import output_of, start

pytestmark = pytest.mark.skipif(threads._max_threads is None, reason="needs torch's OpenMP")


def test_without_torch_the_count_is_openmp_s():
    code = """
        import os, sys, threadpoolctl
        del os.environ["OMP_NUM_THREADS"]
        from fasttucker.kernels.cpu.runtime import threads
        threads._QUOTA = 99
        print(threads.thread_count(), len(threads._pool.submit(os.sched_getaffinity, 0).result()))
        with threadpoolctl.threadpool_limits(5):
            print(threads.thread_count())
            threads._QUOTA = 3
            print(threads.thread_count(), "torch" in sys.modules)
    """
    cores = str(len(os.sched_getaffinity(0)))
    found = output_of(start(code, OMP_NUM_THREADS="1", OMP_PROC_BIND="true")).split()
    assert found == [cores, cores, "5", "3", "False"]


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, sys.maxsize),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, sys.maxsize),
        ({}, sys.maxsize),
    ],
)
def test_a_container_s_quota(tmp_path, files, quota):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.cpu_quota(tmp_path) == quota
