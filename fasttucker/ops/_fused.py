"""The one way from an op to its kernels, and the fall-back to torch's own ops.

| Call                                                   | Runs                                  |
|--------------------------------------------------------|---------------------------------------|
| Eager, on plain tensors                                | The launchers, in `_Eager`            |
| Under `torch.compile` or a dispatch mode               | The launchers, as `fasttucker::fused` |
| Exported, transformed, differentiated twice, all else  | `FusedOp.contracted`                  |
"""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fasttucker.ops import _backend
from fasttucker.ops._checks import (
    FULL_PRECISION,
    HALF_PRECISION,
    are_addressable,
    common_dtype,
    is_autocasting,
    is_dense,
    signature_of,
)

Gradients = Sequence[Tensor | None]
Kept = dict[str, object] | None  # What a launcher's forward pass leaves for its backward pass.
_MOST_SIGNATURES = 1024
_TRACEABLE: dict[str, "FusedOp"] = {}


class Inputs(NamedTuple):
    constants: Sequence[Tensor]  # Indices or a graph, which have no gradient.
    params: Sequence[Tensor]
    option: Any = False  # In a traceable op, whether it ends in its activation.


class FusedOp:
    """A differentiable function of `Inputs`, as kernels and as torch's own ops."""

    launchers: ClassVar[str]  # Each back end's file of launchers.
    names: ClassVar[tuple[str, str]]  # Of the constants and the parameters, for errors.
    is_traceable: ClassVar[bool] = True

    def __init__(self, name: str) -> None:
        self.name = name
        # Calls that went to the kernels as they were. Checking one costs as much as a small batch.
        self._passed: set[tuple[Any, ...]] = set()
        if self.is_traceable:
            _TRACEABLE[name] = self

    def output_shape(self, inputs: Inputs) -> tuple[int, ...]:
        """Raises unless the shapes fit together."""
        raise NotImplementedError

    def contracted(self, inputs: Inputs) -> Tensor:
        raise NotImplementedError

    def forward(self, kernels: ModuleType, inputs: Inputs, kept: Kept) -> Tensor:
        raise NotImplementedError

    def backward(
        self,
        kernels: ModuleType,
        inputs: Inputs,
        grad: Tensor,
        needs: Sequence[bool],
        activated: Tensor | None,
        kept: Kept,
    ) -> Gradients:
        """One for each parameter. `activated` is the output, if it ended in the activation."""
        raise NotImplementedError

    def __call__(
        self, constants: Sequence[Tensor], params: Sequence[Tensor], option: Any
    ) -> Tensor:
        if is_eager():
            signature = signature_of((*constants, *params))
            if (signature, len(constants), option) in self._passed:
                return self._eager(constants, params, option, signature)
        inputs = Inputs(constants, params, option)
        self.output_shape(inputs)
        dtype = common_dtype(constants, params, self.names)
        computed = dtype
        if dtype in HALF_PRECISION and not _has_half_kernels(params[0]):
            computed = torch.float32
        params = [param if param.dtype == computed else param.to(computed) for param in params]
        output = self._routed(Inputs(constants, params, option))
        return output if computed == dtype else output.to(dtype)

    def _routed(self, inputs: Inputs) -> Tensor:
        """For inputs whose shapes, devices and dtypes fit."""
        constants, params, option = inputs
        if (
            _is_transformed()
            or params[0].is_complex()
            or not all(map(is_dense, (*constants, *params)))
        ):
            return self._without_kernels(inputs)
        if not is_eager():
            if self.is_traceable:
                return torch.ops.fasttucker.fused(self.name, constants, params, option)
            return self._without_kernels(inputs)
        if signature_of((*constants, *params)) is None:
            return self._without_kernels(inputs)
        params = [param.contiguous() for param in params]
        signature = signature_of((*constants, *params))
        if len(self._passed) > _MOST_SIGNATURES:
            self._passed.clear()
        if params[0].dtype in FULL_PRECISION:  # What half precision gives depends on autocast.
            self._passed.add((signature, len(constants), option))
        return self._eager(constants, params, option, signature)

    def _eager(self, constants: Any, params: Any, option: Any, signature: Any) -> Tensor:
        inputs = Inputs(constants, params, option)
        if torch.is_grad_enabled():
            for param in params:
                if param.requires_grad:
                    return _apply_eager((self, inputs, signature), *params)
        return self.forward(self._kernels(params), inputs, None)

    def _kernels(self, params: Sequence[Tensor]) -> ModuleType:
        return _backend.launchers(self.launchers, params[0].device)

    def _without_kernels(self, inputs: Inputs) -> Tensor:
        device = inputs.params[0].device
        if not is_autocasting(device):
            return self.contracted(inputs)
        with torch.autocast(device.type, enabled=False):  # The kernels keep full precision too.
            return self.contracted(inputs)


def is_eager() -> bool:
    """Whether nothing traces, transforms or watches this call, so it can skip the dispatcher."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
    )


def _is_transformed() -> bool:
    """Whether torch must see every step: to transform it, or to save it for another runtime."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.compiler._is_exporting_flag  # Older compilers take `is_exporting()` to be true.
        or torch.jit.is_tracing()
    )


def _has_half_kernels(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or not tensor.is_cpu:
        return tensor.is_cuda
    return _backend.backend_name(tensor.device) == "gpu"


def _save(ctx: Any, op: FusedOp, inputs: Inputs, output: Tensor) -> None:
    ctx.call = op, len(inputs.constants), inputs.option
    ctx.save_for_backward(output if inputs.option is True else None, *inputs[0], *inputs[1])


def _restore(ctx: Any) -> tuple[FusedOp, Inputs, Tensor | None]:
    op, count, option = ctx.call
    activated, *tensors = ctx.saved_tensors
    return op, Inputs(tensors[:count], tensors[count:], option), activated


def _autograd_gradients(
    op: FusedOp, inputs: Inputs, grad: Tensor, needs: Sequence[bool]
) -> Gradients:
    """Through the contracted form, so they have derivatives of their own."""
    with torch.enable_grad():
        params = [param.view_as(param) for param in inputs.params]  # Tells tied uses apart.
        output = op._without_kernels(inputs._replace(params=params))
    wanted = [param for param, need in zip(params, needs, strict=True) if need]
    grad = grad if grad.layout == torch.strided else grad.to_dense()
    grads = torch.autograd.grad(output, wanted, grad, create_graph=torch.is_grad_enabled())
    return _in_place_of_needs(grads, needs)


def _in_place_of_needs(grads: Sequence[Tensor], needs: Sequence[bool]) -> Gradients:
    remaining = list(grads)
    return [remaining.pop(0) if need else None for need in needs]


def _traced_gradients(ctx: Any, grad: Tensor, needs: Sequence[bool]) -> Gradients:
    op, inputs, activated = _restore(ctx)
    if torch.is_grad_enabled() or _is_transformed() or not op.is_traceable:
        return _autograd_gradients(op, inputs, grad, needs)
    grads = torch.ops.fasttucker.fused_backward(op.name, *inputs, grad, needs, activated)
    return _in_place_of_needs(grads, needs)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[FusedOp, Inputs, Any], *params: Tensor) -> Tensor:
        op, inputs, signature = call
        kernels = op._kernels(params)
        kept: Kept = {}
        output = op.forward(kernels, inputs, kept)
        _save(ctx, op, inputs, output)
        ctx.launch = kernels, kept, signature, (output.shape, output.dtype, output.device)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        if not is_eager():
            return None, *_traced_gradients(ctx, grad, needs)
        op, inputs, activated = _restore(ctx)
        kernels, kept, signature, output = ctx.launch
        if not torch.is_grad_enabled():
            # Hooks on saved tensors, and assignments to `data`, can have changed anything since.
            expected = signature if activated is None else (*signature, (*output, True))
            saved = *inputs.constants, *inputs.params, *(() if activated is None else (activated,))
            found = signature_of((grad, *saved))
            if found and found[0][:3] == output and found[1:] == expected:
                return None, *op.backward(kernels, inputs, grad, needs, activated, kept)
        return None, *_autograd_gradients(op, inputs, grad, needs)


# `Function.apply` first looks for the wrappers of `torch.func`, which `_routed` has turned away.
_apply_eager: Callable[..., Tensor] = super(torch.autograd.Function, _Eager).apply


def _admitted(name: str, inputs: Inputs, *per_output: Tensor) -> tuple[FusedOp, Inputs]:
    """Anyone can call a registered op, and a traced program repeats none of `FusedOp`'s checks."""
    if name not in _TRACEABLE:
        raise ValueError(f"there is no op named {name!r}")
    op = _TRACEABLE[name]
    shape = op.output_shape(inputs)
    tensors = *inputs.params, *per_output
    common_dtype(inputs.constants, tensors, op.names)
    dtypes = FULL_PRECISION + HALF_PRECISION * _has_half_kernels(tensors[0])
    if any(tensor.dtype != tensors[0].dtype or tensor.dtype not in dtypes for tensor in tensors):
        raise TypeError(f"the kernel of {name} needs one dtype among {dtypes}")
    if any(tensor.shape != shape for tensor in per_output):
        raise ValueError(f"the output of {name} and its gradient have shape {shape}")
    if not are_addressable(*inputs.constants, *tensors):
        raise ValueError(f"the kernel of {name} needs tensors with storage")
    return op, inputs._replace(params=[param.contiguous() for param in inputs.params])


def _launch(name: str, constants: Any, params: Any, option: bool) -> Tensor:
    op, inputs = _admitted(name, Inputs(constants, params, option))
    return op.forward(op._kernels(params), inputs, None)


def _launch_backward(
    name: str, constants: Any, params: Any, option: bool, grad: Tensor, needs: Any, activated: Any
) -> list[Tensor]:
    """A registered op cannot return None, so it returns only the gradients that are needed."""
    per_output = [grad] if activated is None else [grad, activated]
    op, inputs = _admitted(name, Inputs(constants, params, option), *per_output)
    if len(needs) != len(params):
        raise ValueError(f"needs must have a flag for each of the {len(params)} parameters")
    activated = None if activated is None else activated.contiguous()
    grads = op.backward(op._kernels(params), inputs, grad, needs, activated, None)
    return [grad for grad, need in zip(grads, needs, strict=True) if need and grad is not None]


def _fake(name: str, constants: Any, params: Any, option: bool) -> Tensor:
    return params[0].new_empty(_TRACEABLE[name].output_shape(Inputs(constants, params, option)))


def _fake_backward(
    name: str, constants: Any, params: Any, option: bool, grad: Tensor, needs: Any, activated: Any
) -> list[Tensor]:
    return [param.new_empty(param.shape) for param, need in zip(params, needs, strict=True) if need]


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    _save(ctx, _TRACEABLE[inputs[0]], Inputs(*inputs[1:]), output)
    ctx.needs = [param.requires_grad for param in inputs[2]]


def _registered_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return None, [None] * ctx.call[1], _traced_gradients(ctx, grad, ctx.needs), None


def register(schema: str, function: Callable[..., Any], fake: Any = None) -> None:
    """Define `torch.ops.fasttucker.<name>`. Without a `fake`, tracing looks inside `function`."""
    name = "fasttucker::" + schema[: schema.index("(")]
    torch.library.define(name, schema[schema.index("(") :], tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(name, ("cpu", "cuda") if fake else "CompositeImplicitAutograd", function)
    if fake:
        torch.library.register_fake(name, fake)


_ARGUMENTS = "str name, Tensor[] constants, Tensor[] params, bool option"
register(f"fused({_ARGUMENTS}) -> Tensor", _launch, _fake)
register(
    f"fused_backward({_ARGUMENTS}, Tensor grad, bool[] needs, Tensor? activated) -> Tensor[]",
    _launch_backward,
    _fake_backward,
)
torch.library.register_autograd(
    "fasttucker::fused", _registered_gradients, setup_context=_setup_context
)
