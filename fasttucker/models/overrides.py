"""Whether a model still computes what its class does, so that a fused path may stand in for it."""

import functools
import inspect

from torch import nn
from torch.nn.modules import module as torch_module

# Our methods that a subclass can replace without changing a prediction or a training step.
_HARMLESS = {"__init__", "_load_from_state_dict", "extra_repr", "reconstruct", "to_tensorly"}


@functools.lru_cache(maxsize=256)
def _methods(kind: type) -> tuple[frozenset[str], frozenset[str]]:
    """The methods that the class's equation may use, and those of them that a subclass replaces."""
    used = {"__call__"}
    foreign: set[str] = set()
    for cls in kind.__mro__:
        if cls in nn.Module.__mro__:
            continue
        if cls.__module__.startswith("fasttucker.models."):
            used.update(name for name, value in vars(cls).items() if inspect.isfunction(value))
        else:
            foreign.update(vars(cls))
    used -= _HARMLESS
    return frozenset(used), frozenset(used & foreign)


def overrides(model: nn.Module) -> frozenset[str]:
    """The methods that a subclass, or an attribute of this instance, replaces."""
    used, replaced = _methods(type(model))  # type: ignore[arg-type]
    return replaced if used.isdisjoint(vars(model)) else replaced | used.intersection(vars(model))


def is_intercepted(*modules: nn.Module) -> bool:
    """Whether a call of any of these does more than run its class's `forward`."""
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            return True
        if module._backward_hooks or module._backward_pre_hooks:
            return True
    return bool(torch_module._has_any_global_hook())


def is_altered(model: nn.Module) -> bool:
    return bool(overrides(model)) or is_intercepted(model)
