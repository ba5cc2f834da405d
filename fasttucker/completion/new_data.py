"""Other rows and entries for a fitted model."""

from dataclasses import dataclass

import numpy as np

from fasttucker.completion.analysis.series import SeriesIndex


@dataclass(frozen=True)
class NewData:
    """Entries on rows that need not be the fitted ones.

    Attributes:
        known: The entries, in the new rows.
        rows: For each mode, the fitted row that each new row was, or −1.
        free: For each mode, a mask of the rows to estimate from `known`: those that were not
            fitted, and those whose entries have changed.
        ordered: The modes in which a row resembles its neighbours.
        unrelated: Whether the entries only share the fitted ones' coordinates, not their times.
    """

    known: SeriesIndex
    rows: tuple[np.ndarray, ...]
    free: tuple[np.ndarray, ...]
    ordered: tuple[int, ...]
    unrelated: bool = False
