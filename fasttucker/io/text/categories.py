"""Columns of categories, which a model sees as the codes 0, 1, ..."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fasttucker.io.text.cells import distinct, is_text, is_unknown, matches


def is_declared(column: pd.Series) -> bool:
    """Whether the type itself says that a column holds categories."""
    return column.dtype.name == "category" or column.dtype.kind == "b"


def encode(
    column: pd.Series, markers: Sequence[str], known: Sequence[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Each cell's code, or NaN, and the categories, which start with the `known` ones."""
    codes, cells = distinct(column)
    names = pd.Index([*map(str, cells.tolist())], dtype=object)
    blank = matches(cells, "", markers) if is_declared(column) else is_unknown(cells, markers)
    found = set(names[~blank])
    declared = filter(found.__contains__, map(str, getattr(column.dtype, "categories", ())))
    categories = list(dict.fromkeys([*known, *declared, *sorted(found)]))
    return np.where(blank, np.nan, pd.Index(categories).get_indexer(names))[codes], categories


def decode(codes: np.ndarray, categories: list[str], column: pd.Series) -> pd.Series:
    """The categories of some codes, as cells like those of `column`."""
    own = pd.Series(getattr(column.dtype, "categories", column.dropna().unique()))
    places, names = distinct(own)
    typed = dict(zip(map(str, names.iloc[places]), own.tolist(), strict=True))
    if not is_text(column) or (set(categories) <= {"True", "False"} and column.dtype == object):
        typed = {"True": True, "False": False} | typed
    cells = np.array([typed.get(name, name) for name in categories], object)
    return pd.Series(cells.take(codes.round().astype(int), mode="clip"), dtype=object)
