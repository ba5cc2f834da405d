"""A kernel that compiles in a moment, needs no torch, and shows which members took part."""

import os

import numpy as np
from numba import types

from fasttucker.kernels.cpu.runtime.jit import helper
from fasttucker.kernels.cpu.runtime.memory import address, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.team import run_team


@helper
def sign_in(plan, job, seat, memory):
    span(job, types.int64)[seat[1]] = 1


def members():
    present = np.zeros(8, np.int64)
    run_team(Plan(work=sign_in), address(present), len(present), 0)
    return int(present.sum())


def threads_alive():
    return len(os.listdir("/proc/self/task"))
