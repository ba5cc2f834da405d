"""Which kernels run, and how an op reaches them."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)


def backend_name(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"fasttucker runs on cpu and cuda devices, not on {device.type}")
    return "gpu" if device.type == "cuda" else "cpu"


@functools.cache
def _load(backend: str, name: str) -> ModuleType:
    return import_module(f"fasttucker.kernels.{backend}.{name}")


def launchers(name: str, device: torch.device) -> ModuleType:
    return _load(backend_name(device), name)


def is_traced(tensor: Tensor) -> bool:
    """Whether to go through torch's dispatcher, which eager calls skip to save time."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def needs_autograd() -> bool:
    """If not, an eager op can skip its Function, which costs as much as a small batch."""
    return torch.is_grad_enabled() or torch.autograd.forward_ad._current_level >= 0


def refuse_second_derivative(op: str) -> None:
    # `once_differentiable` would let a gradient penalty through with a wrong result.
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{op} has no second derivative, so its backward cannot run with create_graph=True; "
            f"fasttucker.reference.{op} has one"
        )


def wanted(grads: Sequence[Tensor | None]) -> list[Tensor]:
    """A registered op cannot return None, so it returns only the gradients that are needed."""
    return [grad for grad in grads if grad is not None]


def in_place_of_needs(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """Undo `wanted`."""
    remaining = list(grads)
    return [remaining.pop(0) if need else None for need in needs]


def register_op(
    schema: str,
    launch: Callable[..., Any],
    fake: Callable[..., Any],
    autograd: tuple[Callable[..., Any], Callable[..., Any]] | None = None,
) -> None:
    """Define `torch.ops.fasttucker.<name>`; `autograd` is (setup_context, backward).

    `torch.export` keeps only the op and drops the Function, so the op needs its own gradients.
    """
    name = "fasttucker::" + schema[: schema.index("(")]
    torch.library.define(name, schema[schema.index("(") :], tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda"), launch)
    torch.library.register_fake(name, fake)
    if autograd is not None:
        torch.library.register_autograd(name, autograd[1], setup_context=autograd[0])
