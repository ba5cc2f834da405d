"""What the reader tells the user. Notes and errors put keywords in backticks, as `max_gap`."""

import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fasttucker.io.labels.labelled import Labelled

_PACKAGE = str(Path(__file__).parents[1])


class ReadWarning(UserWarning):
    """The reader assumed something that changes the result."""


class Assumption(str):
    """A note that is also a `ReadWarning`."""

    __slots__ = ()


def warn_of(data: "Labelled") -> None:
    """Warn, once, of each of the data's assumptions, as from the line that called the library."""
    for place, note in enumerate(data.notes):
        if isinstance(note, Assumption):
            data.notes[place] = str(note)
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
                frame, level = frame.f_back, level + 1
            warnings.warn(str(note), ReadWarning, stacklevel=level)
