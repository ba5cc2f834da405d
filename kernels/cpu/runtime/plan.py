"""Plans: constants that a kernel is compiled for, passed as an argument."""

import hashlib
import pkgutil
from typing import Any

from numba import types
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox

from fasttucker.kernels.cpu.runtime.compiler import cgutils, type_attributes


class Plan:
    """Compile-time constants. A kernel is compiled once for each distinct plan that it is given.

    Inside a kernel, an int attribute is a literal, a tuple of ints is a constant tuple, a Numba
    scalar type is callable as a cast, a `helper` or `subroutine` is callable, and plans nest.
    """

    def __init__(self, **constants: Any) -> None:
        self.__dict__.update(constants)
        self._numba_type_ = PlanType({key: _by_name(value) for key, value in constants.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


def _by_name(value: Any) -> Any:
    """Functions enter a cache key by name: their pickles differ from process to process."""
    if isinstance(value, Plan):
        return value._numba_type_
    return f"{value.__module__}:{value.__name__}" if hasattr(value, "py_func") else value


class PlanType(types.Dummy):
    def __init__(self, constants: dict[str, Any]) -> None:
        self.constants = constants
        digest = hashlib.sha256(repr(sorted(constants.items())).encode()).hexdigest()
        super().__init__(f"Plan{digest[:20]}")

    @property
    def modules(self) -> set[str]:
        """Those of the plan's functions, on which a kernel's cache entry depends."""
        values = self.constants.values()
        own = {value.partition(":")[0] for value in values if isinstance(value, str)}
        return own.union(*(value.modules for value in values if isinstance(value, PlanType)))


register_model(PlanType)(models.OpaqueModel)


@unbox(PlanType)
def _unbox_plan(plan: PlanType, value: Any, unboxer: Any) -> Any:
    return NativeValue(unboxer.context.get_dummy_value())


def _attribute_type(plan: PlanType, name: str) -> Any:
    value = plan.constants[name]
    if isinstance(value, types.Number):
        return types.NumberClass(value)
    if isinstance(value, PlanType):
        return value
    if isinstance(value, str):
        return types.Dispatcher(pkgutil.resolve_name(value))
    if isinstance(value, tuple):
        return types.UniTuple(types.int64, len(value))
    return types.literal(int(value))


type_attributes(PlanType, _attribute_type)


@lower_getattr_generic(PlanType)
def _lower_plan_attribute(context: Any, builder: Any, plan: PlanType, _: Any, name: str) -> Any:
    value = plan.constants[name]
    if isinstance(value, types.Type | str):
        return context.get_dummy_value()
    if isinstance(value, tuple):
        return cgutils.pack_array(builder, [context.get_constant(types.int64, v) for v in value])
    return context.get_constant(types.int64, int(value))
