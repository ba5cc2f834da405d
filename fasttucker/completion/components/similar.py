"""`similar`: in a table whose rows are in no order, the values of the most similar rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from fasttucker.completion.analysis.gaps import Queries
from fasttucker.completion.analysis.series import SeriesIndex, ranges
from fasttucker.completion.analysis.transforms import Transform
from fasttucker.completion.components.protocol import Candidate, Search
from fasttucker.completion.new_data import NewData

_MAX_COLUMNS = 1000
_MIN_DENSITY = 0.25
_MAX_EXAMPLES = 3000
_NEIGHBOURS = 24
_SHARPNESS = 1.0, 3.0, 8.0
_CHUNK = 512


@dataclass(frozen=True)
class Similar:
    """`examples` are rows of the table in working units, where `seen`. A neighbour's weight falls
    with its distance to the power of `sharpness`, in those units or, if `raw`, the user's."""

    transform: Transform
    records: int
    examples: np.ndarray
    seen: np.ndarray
    sharpness: float
    raw: bool

    @classmethod
    def fit(cls, search: Search) -> Candidate | None:
        validation = search.validation
        data = search.data
        records = validation.structure.records
        transform = search.transforms[0]
        is_dense = len(data) >= _MIN_DENSITY * data.shape[0] * data.shape[1]
        if (
            data.order > 2
            or validation.structure.axis
            or not is_dense
            or data.shape[1 - records] > _MAX_COLUMNS
        ):
            return None

        def on(known: SeriesIndex, sharpness: float, raw: bool) -> "Similar":
            count = data.shape[records]
            rows = np.linspace(0, count - 1, min(count, _MAX_EXAMPLES)).astype(int)
            return cls(transform, records, *_table(known, transform, records, rows), sharpness, raw)

        def predicted(setting: tuple[float, bool], folds: slice) -> np.ndarray:
            return np.concatenate(
                [on(x.known, *setting).predict(x.queries) for x in validation.folds[folds]]
            )

        settings = [(sharpness, raw) for sharpness in _SHARPNESS for raw in (False, True)]
        best = min(settings, key=lambda x: validation.loss(predicted(x, slice(1))))
        return Candidate(
            predicted(best, slice(None)), lambda _, x: on(x.known, *best), lambda x: on(x, *best)
        )

    def predict(self, queries: Queries) -> np.ndarray:
        assert queries.known is not None
        rows, row = np.unique(queries.indices[:, self.records], return_inverse=True)
        columns = queries.indices[:, 1 - self.records]
        found = np.zeros(len(queries))
        units = np.broadcast_to(
            self.transform.scale / self.transform.scale.max() if self.raw else 1.0,
            self.seen.shape[1],
        )
        examples = self.examples * units
        seen = self.seen.astype(np.float64)
        order = np.argsort(row, kind="stable")
        count = min(_NEIGHBOURS, len(seen))
        for first in range(0, len(rows), _CHUNK):
            values, given = _table(
                queries.known, self.transform, self.records, rows[first : first + _CHUNK]
            )
            values = values * units
            shared = given @ seen.T
            squares = values**2 @ seen.T + given @ examples.T**2 - 2 * values @ examples.T
            # Rows that share few columns may look alike by chance.
            distances = (np.maximum(squares, 0) + np.mean(units**2)) / (shared + 1e-3)
            # A row is not its own neighbour: it lacks the very columns that are asked for.
            nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
            weights = np.take_along_axis(distances, nearest, 1)
            weights = (weights.min(axis=1, keepdims=True) / weights) ** (self.sharpness / 2)
            at = order[slice(*np.searchsorted(row[order], [first, first + _CHUNK]))]
            cells = nearest[row[at] - first], columns[at, None]
            shares = weights[row[at] - first] * self.seen[cells]
            found[at] = (shares * self.examples[cells]).sum(axis=1) / (shares.sum(axis=1) + 1e-12)
        return self.transform.inverse(queries.indices, found)

    def condition(self, new: NewData) -> Self:
        tables: dict[str, Any] = {
            key: new.take(1 - self.records, getattr(self, key), 1, new=0)
            for key in ("examples", "seen")
        }
        return replace(self, transform=new.transform(self.transform), **tables)


def _table(
    known: SeriesIndex, transform: Transform, records: int, rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """These rows' working values, with zeros in the gaps, and a mask of their entries."""
    series = known.along((1 - records,))
    heads = np.column_stack([rows, rows])
    numbers = series.find(heads)
    lengths = np.where(numbers < 0, 0, series.lengths[numbers])
    entries = known.data.take(series.order[ranges(series.starts[numbers], lengths)])
    cells = np.repeat(np.arange(len(rows)), lengths), entries.indices[:, 1 - records]
    values = np.zeros((len(rows), series.length), np.float32)
    seen = np.zeros((len(rows), series.length), bool)
    values[cells] = transform.forward(entries).values
    seen[cells] = True
    return values, seen
