"""Two tables as users have them, with a fifth of the rows hidden, against pandas interpolation."""

from pathlib import Path

import numpy as np
import pandas as pd

import fasttucker as ft
from bench.accuracy import cases
from bench.accuracy.runs import print_header, print_row

# For each file: the columns that name a series (the variable last), the time, and the value.
FILES = {
    "air_quality_long.csv": (["location", "parameter"], "date.utc", "value"),
    "state-population.csv": (["state/region", "ages"], "year", "population"),
}
SEEDS = (42, 0, 1, 2, 3)


def errors(file: str, seed: int) -> dict[str, list[float]]:
    """Each variable's RMSE, ours and then that of pandas."""
    series, time, value = FILES[file]
    frame = pd.read_csv(cases.data_folder() / file).dropna(subset=value).reset_index(drop=True)
    hidden = frame.index.isin(
        np.random.default_rng(seed).permutation(len(frame))[len(frame) * 4 // 5 :]
    )
    gappy = frame.assign(**{value: frame[value].mask(hidden)})
    completer = ft.Completer(progress=False).fit(gappy, modes=[*series, time], value=value)
    steps = frame[time] if frame[time].dtype.kind == "i" else pd.to_datetime(frame[time])

    def interpolate(values: pd.Series) -> np.ndarray:
        timed = values.set_axis(steps[values.index])
        return timed.interpolate("index", limit_direction="both").to_numpy()

    theirs = gappy.groupby(series)[value].transform(interpolate)[hidden]
    test = frame[hidden]
    wrong = pd.DataFrame({"ours": completer.predict(test), "pandas": theirs}).sub(
        test[value], axis=0
    )
    return ((wrong**2).groupby(test[series[-1]]).mean() ** 0.5).T.to_dict("list")


def tables(folder: Path) -> None:
    print_header("File", "Variable", "RMSE", "pandas", "Ratio", "Ratio on four more splits")
    for file in FILES:
        runs = [
            cases.remembered(folder, f"{file}-{seed}", lambda f=file, s=seed: errors(f, s))
            for seed in SEEDS
        ]
        for variable, (ours, theirs) in runs[0].items():
            others = [run[variable][0] / run[variable][1] for run in runs[1:]]
            spread = f"{min(others):.2f} to {max(others):.2f}"
            print_row(
                file, variable, f"{ours:.4g}", f"{theirs:.4g}", f"{ours / theirs:.2f}", spread
            )
