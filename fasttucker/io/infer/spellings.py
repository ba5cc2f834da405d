"""Labels are exact. Two spellings are one label only where their rows make one series."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fasttucker.data.groups import flat_keys
from fasttucker.io.labels.axes import Axis, Labels
from fasttucker.io.labels.parsing import text_keys
from fasttucker.io.notes import Assumption
from fasttucker.io.text.cells import listing

# A second series would hardly fill another's gaps so well by chance.
_DENSE = 0.5
_RARE = 0.25


def merge_spellings(axes: list[Axis], codes: np.ndarray, notes: list[str]) -> list[Axis]:
    """Merge labels that differ in case or by a full stop. Changes `codes` to match."""
    axes = list(axes)
    time = [mode for mode, axis in enumerate(axes) if axis.time]
    stepped = time and all(axes[mode].regular for mode in time)
    for mode, axis in enumerate(axes):
        if axis.kind != "text" or axis.time or not stepped:
            continue
        groups = pd.factorize(text_keys(axis.labels, False))[0]
        if groups.max() + 1 == len(axis):
            continue
        shape = list(map(len, axes))
        others = set(range(len(axes))) - {mode, *time}
        rivals = codes[(np.bincount(groups) > 1)[groups][codes[:, mode]]]
        lines = pd.DataFrame({"row": rivals[:, mode], "group": groups[rivals[:, mode]]})
        lines["series"] = flat_keys(rivals, shape, sorted(others))
        lines["step"] = flat_keys(rivals, shape, time)
        target = np.arange(len(axis))
        for _, group in lines.drop_duplicates().groupby("group"):
            usual = group["row"].value_counts().index[0]
            if _are_one_series(group, group["row"] == usual):
                target[group["row"].to_numpy()] = usual
        kept, rows = np.unique(target, return_inverse=True)
        if len(kept) < len(axis):
            merged = listing(np.delete(axis.labels.to_numpy(), kept), 3)
            notes.append(
                Assumption(
                    f"took {merged} in column {axis.name!r} for other spellings of a label; "
                    "`case_sensitive=True` keeps them apart"
                )
            )
            axes[mode] = replace(axis, labels=Labels(axis.labels[kept]), case_sensitive=False)
            codes[:, mode] = rows[codes[:, mode]]
    return axes


def _are_one_series(lines: pd.DataFrame, usual: pd.Series) -> bool:
    main = lines[usual]
    rest = lines[~usual]
    if lines.duplicated(["series", "step"]).any() or not rest["series"].isin(main["series"]).all():
        return False
    steps = lines.groupby("series")["step"]
    dense = len(lines) > _DENSE * (steps.max() - steps.min() + 1).sum()
    woven = rest["step"].max() > main["step"].min() and rest["step"].min() < main["step"].max()
    return dense and (woven or len(rest) <= max(1, _RARE * len(lines)))
