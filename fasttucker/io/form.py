"""What a model keeps of its data's form, to read more data alike and to answer in kind."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Form:
    """Only `value` is needed: without the rest, the axes decide.

    Attributes:
        value: The name of the values.
        container: The type of object that held them.
        sentinels: The codes for a missing value that were found, by variable.
        categories: What the codes 0, 1, ... of a column stand for.
        others: A table's columns that were neither labels nor values.
        details: What else it takes to build the container, as JSON.
        template: For a table, an Arrow stream of one row of each series, without its values.
    """

    value: str = "value"
    container: str = ""
    sentinels: dict[str, list[float]] = field(default_factory=dict)
    categories: dict[str, list[Any]] = field(default_factory=dict)
    others: Sequence[str] = ()
    details: dict[str, Any] = field(default_factory=dict)
    template: np.ndarray | None = None

    def updated(self, new: "Form") -> "Form":
        """This form, with what more data that was read like it has shown."""
        return replace(
            self,
            sentinels=self.sentinels | new.sentinels,
            categories=self.categories | new.categories,
        )

    def state(self) -> dict[str, Any]:
        """JSON values, and perhaps an array under "template", for a model file."""
        state = {
            "value": self.value,
            "container": self.container,
            "sentinels": self.sentinels,
            "categories": self.categories,
            "others": list(self.others),
            "details": self.details,
        }
        return state if self.template is None else state | {"template": self.template}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Form":
        return cls(
            state["value"], state["container"], state["sentinels"], state["categories"],
            state["others"], state["details"], state.get("template"),
        )  # fmt: skip
