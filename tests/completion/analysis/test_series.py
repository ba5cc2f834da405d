import numpy as np

from fasttucker.completion.analysis.series import SeriesIndex
from fasttucker.data.observations import Observations


def test_entries_are_found_by_row_however_they_were_joined():
    rng, known, parts = np.random.default_rng(0), None, []
    for number, size in enumerate((20_000, 0, 50, 9000, 30_000, 3)):
        rows = np.sort(rng.integers(100 * number, 100 * number + 150, (size, 2)), axis=0)
        parts.append(Observations(rows, rng.random(size), (700, 700), assume_unique=True))
        known = known.joined(parts[-1], {}) if known else SeriesIndex(parts[0], {})
        indices = np.concatenate([part.indices for part in parts])
        np.testing.assert_array_equal(known.data.indices, indices)
        for first, stop in np.sort(rng.integers(700, size=(20, 2))):
            expected = np.flatnonzero((indices[:, 1] >= first) & (indices[:, 1] < stop))
            np.testing.assert_array_equal(known.in_rows(1, first, stop), expected)
