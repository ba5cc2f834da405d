"""Day-ahead forecasts of one column with the others known ahead, against gradient boosting."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor

import fasttucker as ft
from bench.accuracy import cases, masks
from bench.accuracy.gaps import hourly
from bench.accuracy.runs import print_header, print_row

SETS = ("ETTh2", "beijing_pm25", "traffic", "electricity", "meteo", "bafu", "temperature", "airq")
_DAYS = 14


def _boosted(frame: pd.DataFrame, first: int) -> np.ndarray:
    """From the known columns, the calendar, and the target's lags before each midnight."""
    target = frame.iloc[:, 0]
    hours = np.arange(len(frame)) % 24
    midnight = (np.arange(len(frame)) - hours - 1).clip(0)
    lags = [target.shift(x) for x in (24, 48, 168)]
    lags += [target.rolling(x, 1).mean().to_numpy()[midnight] for x in (1, 24)]
    features = np.column_stack([frame.iloc[:, 1:], hours, frame.index.dayofweek, *lags])
    seen = np.flatnonzero(target[:first].notna())
    model = HistGradientBoostingRegressor(random_state=0).fit(features[seen], target.iloc[seen])
    return model.predict(features[first:])


def day_ahead(table: np.ndarray) -> list[float]:
    """RMSE of the first column: blind, with `given`, by `complete`, and by boosting."""
    frame = hourly(table[: len(table) // 24 * 24])
    first, name = len(frame) - 24 * _DAYS, frame.columns[0]
    model, found = ft.Completer(progress=False).fit(frame[:first]), []
    for _, day in frame[first:].resample("D"):
        told = model.forecast(24, given=day.drop(columns=name))
        found.append(
            [
                x[name]
                for x in (model.forecast(24), told, model.complete(day.assign(**{name: np.nan})))
            ]
        )
        model.update(day)
    predicted = [*np.hstack(found), _boosted(frame, first)]
    return [float(np.sqrt(np.nanmean((x - frame[name][first:]) ** 2))) for x in predicted]


def given(folder: Path) -> None:
    print_header("RMSE", "`forecast`", "With `given`", "`complete`", "Gradient boosting")
    for name in SETS:
        run = functools.partial(day_ahead, masks.matrix(name)[:3000, :7])
        print_row(name, *(f"{x:#.3g}" for x in cases.remembered(folder, f"given-{name}", run)))
