"""Running one kernel on a team of threads.

The team is torch's own OpenMP team. Its threads spin between torch's ops, so they answer in a
microsecond, and would take the cores from any other pool. Where torch has no such team, and after a
fork, which breaks it, the threads come from Python.
"""

import ctypes
import os
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.jit import kernel, subroutine
from fasttucker.kernels.cpu.runtime.memory import CACHE_LINE, scratch, span
from fasttucker.kernels.cpu.runtime.plan import Plan
from fasttucker.kernels.cpu.runtime.tasks import COUNTERS, FLAG
from fasttucker.kernels.cpu.runtime.threads import run_tasks


def _find_openmp() -> tuple[int, ...]:
    library, names = ctypes.CDLL(torch._C.__file__), ("GOMP_parallel", "omp_get_thread_num")
    # An exception cannot cross OpenMP, and bounds checks raise them.
    if numba.config.BOUNDSCHECK or not all(hasattr(library, name) for name in names):
        return ()
    return tuple(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names)


_openmp = list(_find_openmp())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_openmp.clear)


def run_team(plan: Plan, job: tuple[Any, ...], limit: int, scratch_bytes: int) -> bool:
    """Call `plan.work(plan, job, seat, memory)` on up to `limit` threads; see `tasks` for seats.

    Members are numbered from 0, and each has its own scratch memory. They may run one after
    another, so any one must be able to finish the job. Returns whether one called `raise_flag`.
    """
    threads = torch.get_num_threads() if limit > 1 else 1
    members, stride = min(limit, threads), -(-scratch_bytes // CACHE_LINE) * CACHE_LINE
    counters = np.zeros(2 * COUNTERS, np.int64)  # A kernel may run two jobs side by side.
    shared = counters, scratch(members * stride)[0], stride, members
    if members == 1:
        _enter(plan, job, shared, (0, 0, 0))
    elif _openmp:  # Asking for fewer threads than torch would make OpenMP end the others.
        _enter(plan, job, shared, (*_openmp, threads))
    else:
        run_tasks(lambda member: _enter(plan, job, shared, (0, 0, member)), members)
    return bool(counters[FLAG])


@subroutine
def _serve(plan: Any, job: Any, shared: Any, member: int) -> None:
    counters, start, stride, members = shared
    if member < members:
        memory = span((start + member * stride, stride), types.uint8)
        plan.work(plan, job, (span(counters, types.int64), member, members), memory)


@intrinsic
def _serve_on_openmp(typing: Any, plan: Any, job: Any, shared: Any, openmp: Any) -> Any:
    call = typing.resolve_function_type(
        types.Dispatcher(_serve), (plan, job, shared, types.int64), {}
    )
    word, pointer = ir.IntType(32), cgutils.voidptr_t

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        start_team, thread_number, threads = cgutils.unpack_tuple(builder, arguments[3])
        packed = cgutils.make_anonymous_struct(builder, [*arguments[:3], thread_number])
        serve = _serve.overloads[call.args]
        context.add_linking_libs([serve.library])

        body_type = ir.FunctionType(ir.VoidType(), [pointer])
        body = ir.Function(builder.module, body_type, builder.module.get_unique_name("team_member"))
        body.linkage = "internal"
        inner = ir.IRBuilder(body.append_basic_block())
        unpacked = inner.load(inner.bitcast(body.args[0], packed.type.as_pointer()))
        *values, ask = (inner.extract_value(unpacked, at) for at in range(4))
        member = inner.call(inner.inttoptr(ask, ir.FunctionType(word, []).as_pointer()), [])
        values.append(inner.sext(member, ir.IntType(64)))
        context.call_internal_no_propagate(inner, serve.fndesc, call, values)
        inner.ret_void()

        start_type = ir.FunctionType(ir.VoidType(), [body.type, pointer, word, word])
        data = builder.bitcast(cgutils.alloca_once_value(builder, packed), pointer)
        start = builder.inttoptr(start_team, start_type.as_pointer())
        builder.call(start, [body, data, builder.trunc(threads, word), word(0)])

    return types.void(plan, job, shared, openmp), emit


@kernel
def _enter(plan: Any, job: Any, shared: Any, team: Any) -> None:
    """`team` is OpenMP's two entry points and its size, or two zeros and this thread's number."""
    if team[0]:
        _serve_on_openmp(plan, job, shared, team)
    else:
        _serve(plan, job, shared, team[2])
