"""Columns of categories, which a model sees as the codes 0, 1, ..."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.labels.names import is_identifier
from fasttucker.io.options import as_list
from fasttucker.io.text.cells import distinct, is_blank, is_text, name_key

_MOST, _ROWS_EACH, _LONGEST = 32, 4, 40
# A blank in such a column says that there was nothing to remark.
_REMARKS = r"(.*\W)?(flags?|qc|qa|quality|cd|attributes?|remarks?|comments?|notes?|units?|tz)"
_BLANKS = {"na", "n/a", "nan", "null", "<na>", "#n/a", "?"}


def is_declared(dtype: Any) -> bool:
    """Whether the type itself says that a column holds categories."""
    return isinstance(dtype, pd.CategoricalDtype) or dtype.kind == "b"


def encode(
    column: pd.Series, markers: Any, known: Sequence[str] = ()
) -> tuple[np.ndarray, list[str]]:
    """Each cell's code, or NaN, and the categories, which start with the `known` ones."""
    codes, cells = distinct(column)
    names = pd.Index([str(cell) for cell in cells.tolist()], dtype=object)
    blank = is_blank(cells) | names.isin([str(marker).strip() for marker in as_list(markers)])
    if not is_declared(column.dtype):
        blank |= names.str.lower().isin(_BLANKS)
    found = set(names[~blank])
    declared = map(str, getattr(column.dtype, "categories", ()))
    categories = list(dict.fromkeys([*known, *(x for x in declared if x in found), *sorted(found)]))
    return np.where(blank, np.nan, pd.Index(categories).get_indexer(names))[codes], categories


def looks_like_categories(column: pd.Series, codes: np.ndarray, categories: list[str]) -> bool:
    """Whether a column is a few names that recur, as free text, IDs and sparse flags are not."""
    known, name = int(np.count_nonzero(~np.isnan(codes))), str(column.name)
    if is_declared(column.dtype):
        return 0 < len(categories) <= max(_MOST, known // 50)
    return (
        1 < len(categories) <= min(_MOST, known / _ROWS_EACH)
        and 2 * known >= len(codes)
        and max(map(len, categories)) <= _LONGEST
        and not is_identifier(name)
        and not re.fullmatch(_REMARKS, name_key(name))
    )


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
