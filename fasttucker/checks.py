"""The limits, and the checks on plain arguments, that every layer shares."""

import math
import operator
from collections.abc import Collection
from typing import Any

MIN_MODES = 2
MAX_MODES = 6
MAX_MODE_SIZE = 2**31 - 1


def check_order(order: int) -> None:
    if not MIN_MODES <= order <= MAX_MODES:
        raise ValueError(f"a tensor has {MIN_MODES} to {MAX_MODES} modes, not {order}")


def check_whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if not low <= number <= high:
        allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}, not {value}")
    return number


def check_level(name: str, level: float | None) -> None:
    if level is not None and not 0 < level < 1:
        raise ValueError(f"{name} must be between 0 and 1, such as 0.9, not {level:g}")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
