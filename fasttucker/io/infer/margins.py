"""A table's rows that are not data: units under the header, totals, footnotes, a closing word."""

from typing import Any

import numpy as np
import pandas as pd

from fasttucker.io.notes import Assumption
from fasttucker.io.text import (
    ANY_NUMBER,
    LIMIT,
    NOT_AVAILABLE,
    SPACED_FLAG,
    Encoded,
    is_blank,
    is_text,
    listing,
    matches,
    tidy,
)
from fasttucker.io.time.formats import looks_like_dates

_SUMMARY = r"\s*((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|average|mean|合计|合計):?\s*"
_DATE = r".*(\d{4}|\d[-/:]\d|\d\.\d+\.\d|\d[ -]\pL{3}[ -]\d).*"
_SENTENCE = r".*:\s.*|[*#].*|(\S+\s+){6}.*"
# The rows that may be margins, those that show what data looks like, and the columns looked at.
_TOP = 5
_BOTTOM = 20
_MIDDLE = 30
_COLUMNS = 60


def margin_rows(frame: pd.DataFrame, markers: Any) -> np.ndarray:
    """A mask of the first and last rows that have words where the others have figures."""
    count = len(frame)
    margins = np.zeros(count, bool)
    texts = np.array([dtype.kind in "OSU" for dtype in frame.dtypes[:_COLUMNS]])
    if count < 3 or not texts.any():
        return margins
    # Slices, because picking rows from a large Arrow column copies all of it.
    middle = max(count // 2, _TOP + _MIDDLE)
    end = middle + _MIDDLE
    parts = np.s_[: _TOP + _MIDDLE, middle:end, max(count - _BOTTOM, end) :]
    sample = pd.concat(frame.iloc[part, :_COLUMNS] for part in parts)
    cells = tidy(sample.loc[:, texts])

    def found(pattern: str, exact: Any = ()) -> np.ndarray:
        return matches(cells, pattern, exact).reshape(-1, len(sample))

    known = ~found(NOT_AVAILABLE, markers)
    figures = found(f"({LIMIT})?({ANY_NUMBER})({SPACED_FLAG})?|{_DATE}") & known
    typed = 2 * figures.sum(1) > known.sum(1)
    others = sample.loc[:, ~texts].count(axis=1).to_numpy()
    words = known & ~figures & typed[:, None]
    held = figures[typed].sum(0) + others
    # One word beside a label is a bad value, and not a row of units.
    wordy = words.sum(0) >= 2 - texts[0] * (typed[0] | ~known[0])
    units = wordy & ((held == 0) | texts[0] & words[0] & (2 * held < words.sum(0)))
    alone = known[1:].sum(0) + others == 0
    blank = alone & ~known[0]
    footnotes = alone & (found(_SENTENCE)[0] | np.roll(blank, 1)) & texts[0]
    closing = wordy & (held == 0) | footnotes
    for side, kind, most in ((1, units, _TOP), (-1, closing, _BOTTOM)):
        run = np.logical_and.accumulate((kind | blank)[::side][:most])
        margins[::side][: len(run)] |= run & ~blank[::side][:most]
    return margins & ~margins.all()


def rows_without_data(
    frame: pd.DataFrame, encoded: dict[str, Encoded], values: list[str], text: Any, notes: list[str]
) -> np.ndarray:
    """A mask of margins of `text`, totals and repeated headers. Other rows must have labels."""
    unlabelled, totals = np.zeros((2, len(frame)), bool)
    for name, (codes, cells) in encoded.items():
        if (blank := is_blank(cells)).any():
            unlabelled |= blank[codes]
        if is_text(cells) and (special := matches(cells, _SUMMARY, [name])).any():
            rows = special[codes]
            text[rows] |= matches(frame[values[0]][rows], "$.", values[:1])
            rows &= matches(cells, _SUMMARY)[codes]
            rest = cells[~special]
            figures = looks_like_dates(rest) or 2 * matches(rest, ANY_NUMBER).sum() >= len(rest) > 0
            totals |= rows & (figures or (rows[-1] and rows.sum() == 1 and len(frame) > 2))
    if (doubtful := unlabelled & ~totals & ~text).any():
        part = frame[doubtful]
        totals[doubtful] = matches(part, _SUMMARY).reshape(-1, len(part)).any(0)
        measured = matches(part[values], rf"\s*({ANY_NUMBER})\s*").reshape(-1, len(part)).any(0)
        for name in encoded:
            for row in part.index[measured & ~totals[doubtful] & is_blank(part[name])]:
                raise ValueError(f"row {row} has a value but no label in column {name!r}")
    left = np.zeros_like(text)
    for why, rows in {"text": text, "a total": totals, "unlabelled": unlabelled}.items():
        if rows.any() and (places := frame.index[rows & ~left].tolist()):
            notes.append(Assumption(f"left out as {why}: row {listing(places, 5)}"))
            left |= rows
    return left
