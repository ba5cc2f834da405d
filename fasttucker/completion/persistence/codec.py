"""Dataclasses as JSON values and arrays, and back. Their fields' names are the file's keys.

A class with `state` and `from_state` methods converts itself. A field that is left out of
comparisons is not saved.
"""

from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

State = dict[str, Any]


def encode(value: Any) -> Any:
    if hasattr(value, "state"):
        return value.state()
    if is_dataclass(value):
        return {x.name: encode(getattr(value, x.name)) for x in fields(value) if x.compare}
    if isinstance(value, dict):
        items = [[key, encode(item)] for key, item in value.items()]
        # JSON's keys are text, so a table by mode is a list of pairs.
        return dict(items) if all(isinstance(key, str) for key in value) else items
    return [encode(item) for item in value] if isinstance(value, list | tuple) else value


def decode(kind: Any, state: Any, **given: Any) -> Any:
    """The value of type `kind` that `encode` made `state` of. A dataclass takes the `given` fields
    as they are, if it has them."""
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is UnionType:
        if state is None and NoneType in parts:
            return None
        # Dataclasses in a union differ in the name of their first field.
        return decode(
            next(x for x in parts if not is_dataclass(x) or fields(x)[0].name in state), state
        )
    if origin is dict:
        return {decode(parts[0], key): decode(parts[1], x) for key, x in dict(state).items()}
    if origin in (list, tuple):
        if origin is list or ... in parts:
            parts = parts[:1] * len(state)
        return origin(decode(*pair) for pair in zip(parts, state, strict=True))
    if hasattr(kind, "from_state"):
        return kind.from_state(state)
    if kind in (int, float, bool, str, np.ndarray):
        if not isinstance(state, (int, float) if kind is float else kind):
            raise TypeError(f"{state!r} is no {kind.__name__}")
        return state
    if kind is Any:
        return state
    hints = get_type_hints(kind)
    if hasattr(kind, "_fields"):
        return kind(*map(decode, hints.values(), state))
    # A field that an older file lacks keeps its default.
    saved = {x: decode(hints[x], state[x]) for x in hints.keys() & state.keys() - given.keys()}
    return kind(**saved, **{x: given[x] for x in hints.keys() & given.keys()})
