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
    """

    known: SeriesIndex
    rows: tuple[np.ndarray, ...]
