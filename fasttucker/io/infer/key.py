"""Finding a table's key: the fewest columns that tell its rows apart."""

import math
import re
from typing import Any

import numpy as np

from fasttucker.io.infer.columns import Columns, is_remark
from fasttucker.io.text import (
    TIME_WORDS,
    is_declared,
    is_identifier,
    is_measure,
    is_year,
    listing,
    matches,
    name_key,
    parse_numbers,
)
from fasttucker.io.time import parts

_ZONE = r"tz|tz cd|time ?zone"
_PLACE = r"(?i)depth|dist|height|alti|elev|level|press|pos|wave|freq|age\b|^[xyz]\b|^k?m\b"
_YEAR = r"\s*(1[89]|20)\d\d(\.0)?\s*"
_FEWEST_ROWS = 12
_MOST_NUMBER_LABELS = 8
# A label of series tells at least this share of the rows apart.
_CLEARLY_LABELS = 0.25


def find_key(columns: Columns, values: list[str], time: list[Any]) -> list[Any]:
    """The columns of each mode, given any that are known to be `values` or `time`."""
    rows = len(columns.frame)
    others = [name for name in columns.frame.columns if name not in values]
    times = _dated(columns, others, time) or _counted(columns, others)
    clock = list(sum(times, ()))
    free = [name for name in others if name not in clock and not columns.are_dates(name)]
    words = [n for n in free if n not in columns.numeric and not re.fullmatch(_ZONE, name_key(n))]
    # Unless it is named, some column has to be the values.
    whole = [n for n in free if n in columns.whole and (values or n != others[-1])]
    whole = [n for n in whole if is_identifier(n) or (not n.isdecimal() and columns.codes(n).all())]
    if not clock:
        words = [name for name in words if name not in columns.gappy or is_identifier(name)]
    if not clock and not any(map(is_identifier, whole)):
        few = 10 * columns.count(*words) < rows and whole != others[:-1]
        words = [] if few and all(_is_trait(columns, name) for name in words) else words
        if not (words or values):
            # The first two columns, if each row has a pair of its own and most pairs have a row.
            pair = whole[:2]
            if (
                pair == others[:2]
                and _FEWEST_ROWS <= rows == columns.count(*pair) > _size(columns, pair) / 2
            ):
                return list(zip(pair))
            if len(whole) > 1 and whole == others[:-1]:
                raise ValueError(
                    f"cannot tell whether {listing(whole)} are labels; name the `modes`"
                )
            return []
    whole = sorted(whole, key=lambda name: not is_identifier(name))[:_MOST_NUMBER_LABELS]
    key = [name for name in free if name in words + whole]
    # A column that numbers the rows is their key only if the others are far from being one.
    if counters := [name for name in key if columns.count(name) > 0.9 * rows]:
        rest = [name for name in key if name not in counters]
        first = counters[0]
        # Readings tell rows apart by chance.
        share = 0.5 if is_identifier(first) else 0.2
        if columns.count(*rest, *clock) < share * _size(columns, rest, *clock):
            rest = [name for name in rest if name in words or is_identifier(name)]
        if columns.count(*rest, *clock) >= rows * (1 - _CLEARLY_LABELS * bool(clock)) > 1:
            key = rest
        elif (
            not time
            and (first in (others[0], *words) or is_identifier(first))
            and columns.count(first) == rows
        ):
            return [(first,)]
    key = _smallest(columns, key, clock)
    readings = [name for name in (*values, *columns.numbers) if name not in key + clock]
    key = _without_remarks(columns, key, clock, readings[:_MOST_NUMBER_LABELS])
    # The time that the user named goes last.
    return sorted([*zip(key), *times], key=lambda x: (x in time, min(map(others.index, x))))


def find_sequence(columns: Columns) -> tuple[list[Any], bool]:
    """The first column, if it runs one way in uneven steps, and whether it holds places or IDs."""
    frame = columns.frame
    name = frame.columns[0]
    # One of several like series is neither.
    alike = len({re.sub(r"\d+", "", own) for own in frame.columns[:2]}) == 1
    if alike or name not in columns.numeric or len(frame) < _FEWEST_ROWS:
        return [], False
    steps = np.diff(parse_numbers(frame[[name]], columns.markers)[0][:, 0])
    if not np.all(steps * steps[0] > 0) or np.allclose(steps, steps[0], 1e-6, 0):
        return [], False
    return [(name,)], name not in columns.whole or bool(re.search(_PLACE, name))


def _dated(columns: Columns, others: list[str], given: list[Any]) -> list[Any]:
    """The modes that are time, less those that others or a subject determine, as a birthday."""
    names = [name for name in others if name not in sum(given, ())]
    dates = list(filter(columns.are_dates, names))
    dates = [name for name in dates if name not in columns.gappy] or dates
    clocks = [n for n in dates if re.match(r"\s*\d\d?:\d\d", str(columns.sample[n].iloc[-1]))]
    days = [name for name in dates if name not in clocks]
    known = dict.fromkeys(days[1:], "") | dict.fromkeys(days[:1], "date")
    chain: list[str] = []
    for role, name in parts.time_columns(names, known | dict.fromkeys(clocks[:1], "time")).items():
        if role in parts.RANGES:
            if np.isnan(parts.part_numbers(columns.sample[name], role)).mean() >= 0.5:
                break
        elif role == "date" and name not in dates:
            break
        chain.append(name)
    # A last part that adds nothing repeats a date, or is a reading: "min" may be the least.
    while len(chain) > 1 and columns.count(*chain) == columns.count(*chain[:-1]):
        is_part = name_key(chain[-1]) in TIME_WORDS or columns.count(chain[-1]) == 1
        if is_part and chain[0] not in dates:
            break
        chain.pop()
    modes = [*given, *zip(dates)]
    if chain[1:]:
        lone = [(name,) for name in dates if name not in chain]
        if chain[0] in dates:
            modes = [*given, tuple(chain), *lone]
        else:
            modes = given + lone + parts.group_columns(chain, columns.frame)
    rows = len(columns.frame)
    subjects = [
        [n] for n in names if modes[1:] and is_identifier(n) and 2 * columns.count(n) <= rows
    ]
    for mode in modes[len(given) :][::-1]:
        rest = [name for other in modes if other != mode for name in other]
        if rest and any(
            columns.count(*by) == columns.count(*by, *mode) for by in (rest, *subjects)
        ):
            modes.remove(mode)
    return modes


def _counted(columns: Columns, others: list[str]) -> list[Any]:
    """Without dates, the numbers that are named like a time, or else like years."""
    numbers = [name for name in others if name in columns.numeric and name != "T"]
    timed = [name for name in numbers if name_key(name) in TIME_WORDS]
    if timed[-1:] == others[-1:] and (len(timed) < 2 or timed == numbers):
        timed = timed[:-1]  # A duration, as the table's values.
    years = [
        n for n in numbers[:-1] if is_year(n) and matches(columns.sample[n], _YEAR).mean() > 0.9
    ]
    return list(zip(timed or years[:1]))


def _is_trait(columns: Columns, name: str) -> bool:
    """Whether names fall on the rows in no order, as those of series would not."""
    codes = columns.codes(name)
    lag = codes.max()
    repeats = max(np.mean(codes[1:] == codes[:-1]), np.mean(codes[lag:] == codes[:-lag]))
    return is_declared(columns.frame[name]) or (repeats < 0.9 and not is_identifier(name))


def _size(columns: Columns, names: list[str], *clock: str) -> int:
    """How many combinations there are of some labels, and of the times."""
    return math.prod(map(columns.count, names)) * columns.count(*clock)


def _smallest(columns: Columns, key: list[str], clock: list[str]) -> list[str]:
    """The key less each column that the others and the time determine."""
    rows = len(columns.frame)
    sizes = {name: columns.count(name) for name in key}

    def first_to_go(name: str) -> tuple[object, ...]:
        measured = name in columns.whole and is_measure(name)
        return not measured, not is_measure(name), -sizes[name] if measured else sizes[name], name

    most = columns.count(*key, *clock)
    shared = [clock] * (columns.count(*clock) <= 0.9 * rows)
    for name in sorted(key, key=first_to_go):
        rest = [other for other in key if other != name]
        if not (rest or clock) or columns.count(*rest, *clock) < most:
            continue
        # In a sparse table any column may be spare by chance, but one called "user" is a mode.
        rivals = [[other] for other in rest] + shared
        own_mode = is_identifier(name) and 1 < sizes[name] <= 0.9 * rows
        if not (own_mode and all(columns.count(name, *by) > columns.count(*by) for by in rivals)):
            key = rest
    return key


def _without_remarks(
    columns: Columns, key: list[str], clock: list[str], readings: list[str]
) -> list[str]:
    """The key less the columns that only tell repeats of a row apart.

    Taken for a label, such a column would have a series invented for each of its values.
    """
    for name in [name for name in key if not is_identifier(name) and len(key + clock) > 1]:
        rest = [other for other in key if other != name]
        count = columns.count(*rest, *clock)
        repeats = columns.count(*key, *clock) - count
        share = repeats / (count + repeats)
        thin = count + repeats < count * columns.count(name) / 3
        if share >= _CLEARLY_LABELS * (1 + thin):
            continue
        dense = 2 * count > _size(columns, rest, *clock)
        differ = columns.count(*rest, *clock, *readings) - count
        agree = differ <= repeats / 10 and columns.count(*readings) > max(count / 10, 1)
        if dense and (agree or (share < 0.02 and (name in columns.whole or is_remark(name)))):
            key = rest
        elif dense or (name in columns.whole and share < _CLEARLY_LABELS):
            raise ValueError(f"cannot tell whether column {name!r} is labels; name the `modes`")
    return key
