"""From a table's cells to labels: dates, numbers or text."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from fasttucker.data.groups import first_rows, number_groups
from fasttucker.io.text.cells import (
    as_text,
    cell_error,
    distinct,
    is_text,
    matches,
    tidy,
)
from fasttucker.io.time import parts
from fasttucker.io.time.formats import Complaint, parse_dates


def distinct_lines(
    frame: pd.DataFrame, encoded: tuple[np.ndarray, pd.Series] | None = None
) -> tuple[np.ndarray, pd.DataFrame, Complaint]:
    """Each line's place among the distinct ones, those, and how to complain of one of them."""
    if frame.shape[1] == 1:
        codes, column = encoded or distinct(frame.iloc[:, 0])
        cells = column.to_frame()
    else:
        columns = np.stack([distinct(column)[0] for _, column in frame.items()], axis=1)
        codes, count = number_groups(columns, [len(frame)] * frame.shape[1], range(frame.shape[1]))
        cells = frame.iloc[first_rows(codes, count)]

    def complain(bad: np.ndarray, problem: str) -> ValueError:
        row = int(np.argmax(bad[codes]))
        line = " ".join(str(column.iloc[row]) for _, column in frame.items())
        cell = pd.Series(line, index=frame.index[[row]], name="+".join(frame.columns))
        return cell_error(cell, 0, problem)

    return codes, cells, complain


def read_dates(
    cells: pd.DataFrame, is_time: bool, day_first: bool | None, complain: Complaint
) -> tuple[pd.DatetimeIndex, bool | None] | None:
    if cells.shape[1] > 1:
        return parts.combine(cells, day_first)
    return parse_dates(cells.iloc[:, 0], is_time, day_first, complain)


def moments_of(frame: pd.DataFrame, day_first: bool | None) -> pd.DatetimeIndex:
    """Each line's date."""
    codes, cells, complain = distinct_lines(frame)
    if (found := read_dates(cells, True, day_first, complain)) is None:
        raise complain(np.ones(len(cells), bool), "is not a date")
    return found[0][codes]


def is_number(cells: pd.Series, padded: bool) -> np.ndarray:
    """Outside of time, 007 is a name and not the number 7."""
    if not is_text(cells):
        real = cells.dtype.kind in "if" or (cells.dtype.kind == "u" and cells.max() < 2**63)
        return np.isfinite(cells.to_numpy()) if real else np.zeros(len(cells), bool)
    whole = r"\d{1,18}" if padded else r"0|[1-9]\d{0,17}"
    return matches(as_text(cells), rf"-?(?:{whole})(?:[.,]\d+)?")


def read_numbers(cells: pd.Series) -> pd.Index:
    if is_text(cells):
        text = pc.replace_substring(as_text(cells), ",", ".")
        whole = not pc.any(pc.match_substring(text, ".")).as_py()
        cells = text.cast(pa.int64() if whole else pa.float64()).to_pandas()
    numbers = cells.to_numpy()
    if numbers.dtype.kind != "f" or np.all((numbers == numbers.round()) & (abs(numbers) < 2**53)):
        return pd.Index(numbers.astype(np.int64))
    # Through text, so that a float32 0.1 is the label 0.1.
    return pd.Index((numbers.astype(str) if numbers.itemsize < 8 else numbers).astype(np.float64))


def read_text(cells: pd.Series | pd.Index) -> pd.Index:
    if cells.dtype.kind == "f" and np.all(cells.to_numpy() % 1 == 0):
        cells = cells.astype(np.int64)
    return pd.Index(pc.fill_null(as_text(cells), "").to_numpy(), dtype=object)


def text_keys(labels: pd.Index, case_sensitive: bool) -> pd.Index:
    """What the spellings of one label have in common."""
    text = tidy(pa.array(labels, pa.string()))
    keys = text if case_sensitive else pc.utf8_rtrim(pc.utf8_lower(text), ".\0")
    return pd.Index(keys.to_numpy(zero_copy_only=False), dtype=object)
