"""`Imputer`: a `Completer` as a scikit-learn transformer."""

from dataclasses import fields
from typing import Any, Self

import numpy as np

from fasttucker.completion.completer import Completer
from fasttucker.completion.options import Options
from fasttucker.data.observations import Observations

try:
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError:
    raise ImportError(
        "Imputer needs scikit-learn, which the extra fasttucker[sklearn] installs"
    ) from None


class Imputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """Fills the NaN, and codes such as -9999, in a table of rows × columns. All columns are kept.

    Args:
        time: Whether the rows are consecutive steps of time. If not, each row is filled from its
            own values alone, whatever rows come with it.
        **options: Those of `Completer`. `bounds` and `kinds` take columns' names or numbers.

    Attributes:
        completer_: The fitted `Completer`.
    """

    def __init__(self, time: bool = True, **options: Any) -> None:
        self.time = time
        self._options = options

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {"time": self.time, **self._options}

    def set_params(self, **params: Any) -> Self:
        # scikit-learn's own checks set every name in the signature, "options" too.
        known = {"time", "progress", "options", *(field.name for field in fields(Options))}
        if unknown := sorted(params.keys() - known):
            raise ValueError(f"Imputer has no parameter {unknown[0]!r}")
        self.time = params.pop("time", self.time)
        self._options = self._options | params
        return self

    def fit(self, X: Any, y: Any = None) -> Self:
        table = self._checked(X, reset=True)
        order = {"time": (0,)} if self.time else {"unordered": (0, 1)}
        options = {"progress": False, "variable_mode": 1, **order, **self._options}
        numbers = {name: at for at, name in enumerate(getattr(self, "feature_names_in_", ()))}
        for key in ("bounds", "kinds"):
            if isinstance(options.get(key), dict):
                options[key] = {numbers.get(name, name): x for name, x in options[key].items()}
        self.completer_ = Completer(**options).fit(_entries(table))
        self._blank_codes(table)
        self._usual_row = np.ma.median(np.ma.masked_invalid(table), axis=0).filled(np.nan)
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        table = self._checked(X, reset=False)
        self._blank_codes(table)
        if len(cells := np.argwhere(np.isnan(table))):
            # Rows with no value at all are still new rows, so give them some company.
            given = np.vstack([table, self._usual_row]) if len(cells) == table.size else table
            fill = self.completer_.fill(_entries(given), cells, unrelated=not self.time)
            table[*cells.T] = fill.values
        return table

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _blank_codes(self, table: np.ndarray) -> None:
        """Put NaN in each cell that the model takes for missing."""
        kept = np.zeros(table.shape, bool)
        kept[*self.completer_.open(_entries(table)).data.indices.T] = True
        table[~kept] = np.nan

    def _checked(self, table: Any, reset: bool) -> np.ndarray:
        settings = {
            "dtype": (np.float64, np.float32),
            "ensure_all_finite": "allow-nan",
            "copy": True,
        }
        return validate_data(self, table, reset=reset, **settings)


def _entries(table: np.ndarray) -> Observations:
    known = ~np.isnan(table)
    return Observations(np.argwhere(known), table[known], table.shape, assume_unique=True)
