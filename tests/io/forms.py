"""Small inputs for the readers' tests, and a way to fill them that needs no model."""

import numpy as np
import pandas as pd

from fasttucker.io.options import Extent, ReadOptions, take_settings
from fasttucker.io.read import open_source
from fasttucker.io.source import Fill

# One empty cell (north, 14th) and one absent step for both stations (the 16th).
CLEAN = """\
station,city,date,level
north,Oslo,2024-01-13,1.5
north,Oslo,2024-01-14,
north,Oslo,2024-01-15,1234.5
north,Oslo,2024-01-17,-4.0
south,Rome,2024-01-13,0.0
south,Rome,2024-01-14,6.5
south,Rome,2024-01-15,7.5
south,Rome,2024-01-17,8.5
"""
GUESS = 7.26


def saved(folder, text, name="in.csv"):
    path = folder / name
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def dense(data):
    array = np.full(data.shape, np.nan)
    array[tuple(data.indices.T)] = data.values
    return array


def guessed(data, interval=False, marks=True, **keywords):
    """The source, and a fill that puts GUESS in each of its gaps."""
    extent = take_settings(Extent, keywords)
    source = open_source(data, ReadOptions(**keywords))
    cells = source.gaps(extent)
    values = np.full(len(cells), GUESS)
    return source, Fill(cells, values, (values - 1, values + 1) if interval else None, marks)


def filled(data, **keywords):
    source, fill = guessed(data, **keywords)
    return source.filled(fill)


def rewritten(folder, text, name="in.csv", output=None, **keywords):
    """The text of the file that filling `text` writes."""
    source, fill = guessed(saved(folder, text, name), **keywords)
    path = folder / (output or f"out-{name}")
    source.write(path, fill)
    return path.read_bytes().decode(keywords.get("encoding", "utf-8"))


def damaged(content, seed):
    """The bytes with a few pieces changed, dropped, repeated or cut off."""
    rng, content = np.random.default_rng(seed), bytearray(content)
    pieces = [
        *(bytes([c]) for c in b'0129,;.-:"# \t\r\n\0\xff'),
        b"NA",
        b"e99",
        b"Total",
        b"9" * 20,
    ]
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(content) + 1)
        end = start + rng.choice([0, 1, 1, 1, 3, 20, len(content)])
        choices = [pieces[rng.integers(len(pieces))], rng.bytes(1), b"", content[start:end] * 2]
        content[start:end] = choices[rng.choice(4, p=[0.6, 0.1, 0.15, 0.15])]
    return bytes(content)


def hourly(days=10, columns=2, step="h"):
    """Readings with a daily cycle, to one decimal place."""
    time = pd.date_range("2023-05-01", end=f"2023-05-{days + 1:02}", freq=step, name="time")[:-1]
    cycle = 12 + 5 * np.cos((time.hour + time.minute / 60).to_numpy() / 24 * 2 * np.pi)
    noise = np.random.default_rng(0).normal(0, 1, (len(time), columns))
    names = [f"s{k}" for k in range(columns)]
    return pd.DataFrame((cycle[:, None] + noise).round(1), time, names)


def gappy(frame, every=7):
    """With single gaps, none of them in the first or last row."""
    rows, columns = np.indices(frame.shape)
    return frame.mask(((rows + 3 * columns) % every == 1) & (rows > 0) & (rows < len(frame) - 1))
