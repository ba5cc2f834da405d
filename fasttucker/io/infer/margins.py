"""A table's rows that are not data: units under the header, totals, footnotes, a closing word."""

from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.notes import Assumption
from fasttucker.io.text.cells import all_text, as_text, is_blank, is_text, listing, matches, tidy
from fasttucker.io.text.numbers import ANY_NUMBER, LIMIT, SPACED_FLAG, is_missing_text
from fasttucker.io.time.formats import looks_like_dates

Encoded = dict[str, tuple[np.ndarray, pd.Series]]

_SUMMARY = r"\s*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|mean|合计|合計):?\s*"
_DATE = r".*(\d{4}|\d[-/:]\d|\d\.\d+\.\d|\d[ -]\pL{3}[ -]\d).*"
_SENTENCE = r".*:\s.*|[*#].*|(\S+\s+){6}.*"
# The rows that may be margins, those that show what data looks like, and the columns looked at.
_TOP = 5
_BOTTOM = 20
_MIDDLE = 30
_COLUMNS = 60


def margin_rows(frame: pd.DataFrame, markers: Any) -> np.ndarray:
    """The positions of the first and last rows that have words where the others have figures."""
    count = len(frame)
    texts = np.array([dtype.kind in "OSU" for dtype in frame.dtypes[:_COLUMNS]])
    if count < 3 or not texts.any():
        return np.arange(0)
    # Slices, because picking rows from a large Arrow column copies all of it.
    ends = [0, _TOP + _MIDDLE, max(count // 2, _TOP + _MIDDLE), count // 2 + _MIDDLE]
    parts = [slice(*ends[:2]), slice(*ends[2:]), slice(max(count - _BOTTOM, *ends), count)]
    rows = np.concatenate([np.arange(*part.indices(count)) for part in parts])
    sample = pd.concat([frame.iloc[part, :_COLUMNS] for part in parts])
    cells = tidy(all_text(sample.loc[:, texts]).combine_chunks().fill_null(""))

    def found(mask: np.ndarray) -> np.ndarray:
        return mask.reshape(-1, len(rows)).T

    known = found(~is_missing_text(cells, markers))
    figures = found(matches(cells, f"({LIMIT})?({ANY_NUMBER})({SPACED_FLAG})?|{_DATE}")) & known
    typed = 2 * figures.sum(axis=0) > known.sum(axis=0)
    others = sample.loc[:, ~texts].notna().to_numpy().sum(axis=1)
    words = (known & ~figures)[:, typed]
    held = figures[:, typed].sum(axis=1) + others
    # One word beside a label is a bad value, and not a row of units.
    at_start = (typed[0] | ~known[:, 0]) & texts[0]
    wordy = words.sum(axis=1) >= np.where(at_start, 1, 2)
    undated = words[:, 0] if typed[0] and texts[0] else False
    units = wordy & ((held == 0) | (undated & (2 * held < words.sum(axis=1))))
    alone = known[:, 1:].sum(axis=1) + others == 0
    blank = alone & ~known[:, 0]
    footnotes = alone & (found(matches(cells, _SENTENCE))[:, 0] | np.roll(blank, 1)) & texts[0]
    top = np.logical_and.accumulate((units | blank)[:_TOP])
    bottom = np.logical_and.accumulate(((wordy & (held == 0)) | footnotes | blank)[::-1][:_BOTTOM])
    margins = np.zeros(len(rows), bool)
    margins[: len(top)] |= top
    margins[len(rows) - len(bottom) :] |= bottom[::-1]
    return rows[:0] if margins.all() else rows[margins & ~blank]


def rows_without_data(
    frame: pd.DataFrame, encoded: Encoded, values: list[str], margins: np.ndarray, notes: list[str]
) -> np.ndarray:
    """A mask of the margins, totals and repeated headers. Any other row must have its labels."""
    unlabelled, totals = np.zeros((2, len(frame)), bool)
    text = margins.copy()
    for name, (codes, cells) in encoded.items():
        if (blank := is_blank(cells)).any():
            unlabelled |= blank[codes]
        if not is_text(cells):
            continue
        if (header := (cells == name).to_numpy(bool, na_value=False)).any():
            again = np.flatnonzero(header[codes])
            text[again[as_text(frame[values[0]].iloc[again]).to_numpy() == values[0]]] = True
        if (summary := matches(as_text(cells), _SUMMARY)).any():
            rows = summary[codes]
            others = cells[~summary]
            last_alone = rows[-1] and rows.sum() == 1 and len(frame) > 2
            if last_alone or (len(others) and _are_figures(others)):
                totals |= rows
    doubtful = np.flatnonzero(unlabelled & ~totals & ~text)
    if len(doubtful):
        part = frame.iloc[doubtful]
        totals[doubtful] = _any_cell(part, _SUMMARY)
        measured = _any_cell(part[values], rf"\s*({ANY_NUMBER})\s*")
        for row in doubtful[measured & ~totals[doubtful]][:1]:
            name = next(n for n, (codes, cells) in encoded.items() if is_blank(cells)[codes[row]])
            raise ValueError(f"row {frame.index[row]} has a value but no label in column {name!r}")
    kinds = {"text": text, "a total": totals & ~text, "unlabelled": unlabelled & ~totals & ~text}
    for why, rows in kinds.items():
        if rows.any():
            places = listing(frame.index[rows].tolist(), 5)
            notes.append(Assumption(f"left out as {why}: row {places}"))
    return unlabelled | totals | text


def _are_figures(cells: pd.Series) -> bool:
    return looks_like_dates(cells) or matches(as_text(cells), ANY_NUMBER).mean() >= 0.5


def _any_cell(frame: pd.DataFrame, pattern: str) -> Any:
    return np.any([matches(as_text(column), pattern) for _, column in frame.items()], axis=0)
