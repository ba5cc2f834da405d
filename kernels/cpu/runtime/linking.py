"""Functions that are compiled on their own, and that kernels call by address.

One compiled kernel then serves every function of an interface, and one compiled function every
kernel that calls it.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import intrinsic

from fasttucker.kernels.cpu.runtime.compiler import address_of, emit_call_at
from fasttucker.kernels.cpu.runtime.plan import Plan, PlanType


class Interface:
    """`argument_types(real)` gives what follows the plan. The result is a float64.

    Both sides' plans need the same `real`. A kernel that holds the `address` of a
    function calls it as `call(own plan, address, arguments)`.
    """

    def __init__(self, argument_types: Callable[[Any], tuple[Any, ...]]) -> None:
        def signature(plan: PlanType) -> Any:
            kinds = argument_types(plan.constants["real"])
            return types.float64(plan, *kinds)

        @functools.cache
        def address(plan: Plan) -> int:
            """Of `plan.work`, a `linked` function, which is compiled or loaded now."""
            return address_of(plan.work, signature(plan._numba_type_))

        @intrinsic
        def call(_: Any, plan: Any, where: Any, arguments: Any) -> Any:
            callee = signature(plan)

            def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
                given = [
                    context.cast(builder, builder.extract_value(values[2], at), *kinds)
                    for at, kinds in enumerate(zip(arguments, callee.args[1:], strict=True))
                ]
                return emit_call_at(context, builder, values[1], callee, [values[0], *given])

            return types.float64(plan, types.int64, arguments), emit

        self.address = address
        self.call = call
