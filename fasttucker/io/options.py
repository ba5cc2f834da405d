"""What a user can say about how to read their data, and how much of it to fill."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from fasttucker.io.labels.axes import Axis
from fasttucker.io.schema import Schema, take_settings

__all__ = ["AddRows", "Extent", "ReadOptions", "as_list", "take_settings"]

AddRows = Literal["none", "steps", "all"]
Names = Hashable | Sequence[Hashable]


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table or array. Whatever is left out is worked out from the data.

    Args:
        modes: The columns that hold labels. "year+month" makes one time mode of several columns.
        value: The column or columns to fill, or the variable of a .mat or .npz file.
        time: The mode that is time: a name, or for arrays a number.
        missing: Values that mark a missing entry, beside NaN and the usual spellings of NA.
        decimal: "." or ",", where the numbers do not tell.
        day_first: Whether 01/02/2024 is in February, where the dates do not tell.
        case_sensitive: Never take labels that differ in letter case for one.
        encoding: Of a text file.
        sentinels: Whether a conventional code far outside the rest, such as -9999, is missing.
        sheet: Of a workbook, or the group of a netCDF file. The default is the largest.
        categories: Columns of values that hold categories.
        fitted: The axes of the data to read this like, and `known` its schema; see `open_like`.
    """

    modes: Names = None
    value: Names = None
    time: Hashable = None
    missing: float | str | Sequence[float | str] | None = None
    decimal: str | None = None
    day_first: bool | None = None
    case_sensitive: bool = False
    encoding: str = "utf-8"
    sentinels: bool = True
    sheet: str | None = None
    categories: Names = None
    fitted: Sequence[Axis] = ()
    known: Schema | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"`decimal` must be '.' or ',', not {self.decimal!r}")

    @property
    def markers(self) -> list[str]:
        return [str(marker).strip() for marker in as_list(self.missing)]

    @property
    def schema(self) -> Schema:
        """The fitted schema, or else what the options alone say."""
        return self.known or Schema(missing=self.markers, find_sentinels=self.sentinels)

    @property
    def fitted_columns(self) -> list[Any]:
        """The fitted value columns, if they are a mode."""
        return [name for axis in self.fitted if axis.of_columns for name in axis.labels]

    def fitted_axis(self, name: str) -> Any:
        return {axis.name: axis for axis in self.fitted}.get(name)


@dataclass(frozen=True)
class Extent:
    """Which cells to fill, beside the empty ones.

    Args:
        add_rows: "steps" adds the missing time steps of series that exist, "all" every
            combination of labels, and "none" nothing.
        max_gap: Leave longer gaps empty: a number of time steps, or a duration such as "6h".
    """

    add_rows: AddRows = "steps"
    max_gap: Any = None

    def __post_init__(self) -> None:
        if self.add_rows not in get_args(AddRows):
            raise ValueError(f"`add_rows` must be none, steps or all, not {self.add_rows!r}")


def as_list(items: Any) -> list[Any]:
    """None, one item or several, as a list."""
    if items is None:
        return []
    return [items] if isinstance(items, str) or not hasattr(items, "__iter__") else list(items)
