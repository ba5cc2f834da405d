"""Columns of categories, which a model sees as the codes 0, 1, ..."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.text.cells import distinct, is_blank, is_text, is_unknown


def is_declared(dtype: Any) -> bool:
    """Whether the type itself says that a column holds categories."""
    return isinstance(dtype, pd.CategoricalDtype) or dtype.kind == "b"


def encode(
    column: pd.Series, markers: Sequence[str], known: Sequence[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Each cell's code, or NaN, and the categories, which start with the `known` ones."""
    codes, cells = distinct(column)
    names = pd.Index([str(cell) for cell in cells.tolist()], dtype=object)
    blank = is_blank(cells) | names.isin(markers)
    blank |= not is_declared(column.dtype) and is_unknown(cells, ())
    found = set(names[~blank])
    declared = map(str, getattr(column.dtype, "categories", ()))
    categories = list(dict.fromkeys([*known, *(x for x in declared if x in found), *sorted(found)]))
    return np.where(blank, np.nan, pd.Index(categories).get_indexer(names))[codes], categories


def decode(codes: np.ndarray, categories: list[str], column: pd.Series) -> pd.Series:
    """The categories of some codes, as cells like those of `column`."""
    declared = getattr(column.dtype, "categories", None)
    own = pd.Series(column.dropna().unique() if declared is None else declared)
    places, names = distinct(own)
    typed = dict(zip((str(name) for name in names.iloc[places]), own.tolist(), strict=True))
    if not is_text(column) or (set(categories) <= {"True", "False"} and column.dtype == object):
        typed = {"True": True, "False": False} | typed
    cells = np.array([typed.get(name, name) for name in categories], dtype=object)
    return pd.Series(cells[np.rint(codes).astype(np.int64).clip(0, len(cells) - 1)], dtype=object)
