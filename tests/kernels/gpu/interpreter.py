"""Makes Triton's interpreter show what it would hide: stray accesses, races and tf32 rounding.

The interpreter runs a launch's programs one after another, on raw addresses. This watches every
load, store and atomic, and fails a launch that would be unsafe if the programs ran at once.
"""

import functools

import numpy as np
import torch
from triton.runtime import interpreter

Builder = interpreter.InterpreterBuilder


class UnsafeLaunch(AssertionError):
    pass


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)


def _extent(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Audit:
    """One launch's accesses, as arrays of (address, program)."""

    def __init__(self, arguments):
        extents = [_extent(tensor) for tensor in _tensors(arguments) if tensor.numel()]
        self.starts, self.stops = np.array(extents, np.uint64).T[:, :, None]
        self.accesses = {"load": [], "store": [], "add": []}

    def check_bounds(self, kind, addresses):
        if not ((self.starts <= addresses) & (addresses < self.stops)).any(0).all():
            raise UnsafeLaunch(f"a {kind} falls outside every argument")

    def record(self, kind, addresses, program):
        self.accesses[kind].append(np.stack([addresses, np.full_like(addresses, program)]))

    def check_races(self):
        loads, stores, adds = (
            np.concatenate([np.empty((2, 0), np.uint64), *parts], axis=1)
            for parts in self.accesses.values()
        )
        if np.isin(loads[0], adds[0]).any():
            raise UnsafeLaunch("a launch reads what it adds to")
        if _is_shared(stores[0], np.concatenate([loads, stores, adds], axis=1)):
            raise UnsafeLaunch("a program stores where another reads or writes")
        # A program's loop adds in order, since each pass gives an address to the same thread.
        repeats = any(len(set(each[0])) < each.shape[1] for each in self.accesses["add"])
        if torch.are_deterministic_algorithms_enabled() and (repeats or _is_shared(adds[0], adds)):
            raise UnsafeLaunch("the order of atomic additions decides the result")


def _is_shared(addresses, accesses):
    touched = np.unique(accesses[:, np.isin(accesses[0], addresses)], axis=1)[0]
    return (touched[1:] == touched[:-1]).any()


def _dot(builder, left, right, total, precision, _):
    """BLAS rounds equal columns differently by their position, which tensor cores do not."""
    operands = left.data, right.data
    if precision.name == "TF32":
        operands = [(x.view(np.int32) & -(1 << 13)).view(np.float32) for x in operands]
    product = (operands[0][:, :, None] * operands[1]).sum(1)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def audit_launches(monkeypatch):
    current, patches = [], {}
    run, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang

    def patch_once(function):
        """The interpreter patches `triton.language` anew at each call, which is slow."""
        if function.__module__ not in patches:
            patches[function.__module__] = patch_language(function)
            # Triton 3.6 calls int() on a one-element array, which NumPy 2.4 refuses.
            interpreter.tl.tensor.__index__ = lambda scalar: scalar.handle.data.item()
        return patches[function.__module__]

    def audited_run(executor, *args, **kwargs):
        patches.clear()
        current[:] = [Audit((*args, *kwargs.values()))]
        with np.errstate(all="ignore"):  # A GPU does not trap on NaN or overflow.
            run(executor, *args, **kwargs)
        current[0].check_races()

    def watch(name, kind, pointers_at, mask_at):
        original = getattr(Builder, name)

        @functools.wraps(original)
        def watched(builder, *args):
            pointers = args[pointers_at]
            addresses = pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape) != 0]
            addresses = addresses if kind == "add" else np.unique(addresses)
            current[0].check_bounds(kind, addresses)
            # The only int32 stores elect each row's owner, where any winner will do.
            if not (kind == "store" and pointers.get_element_ty().is_int32()):
                x, y, _ = builder.grid_idx
                current[0].record(kind, addresses, x << 16 | y)
            return original(builder, *args)

        monkeypatch.setattr(Builder, name, watched)

    monkeypatch.setattr(interpreter.GridExecutor, "__call__", audited_run)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(Builder, "create_dot", _dot)
    watch("create_masked_load", "load", 0, 1)
    watch("create_masked_store", "store", 0, 2)
    watch("create_atomic_rmw", "add", 1, 3)
