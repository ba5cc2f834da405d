"""Public tensors, downloaded once and cached."""

import os
from pathlib import Path

import pooch

from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.read import read

_NYC_TAXI_URL = (
    "https://raw.githubusercontent.com/xinychen/transdim/"
    "99a31275f12504f59b0c3d3debd50fea92b2e973/datasets/NYC-data-set/tensor.mat"
)
_NYC_TAXI_SHA256 = "3514ad3922083176215590c4a59563464833b2d889764199de3913f71fff47be"


def nyc_taxi() -> Labelled:
    """Taxi trips by pick-up zone, drop-off zone and hour: 30 × 30 × 1464, with zeros left out.

    From the NYC Taxi and Limousine Commission, prepared by Xinyu Chen (xinychen/transdim, MIT).
    A nyc_taxi.npz or nyc_taxi.mat in the folder FASTTUCKER_DATA saves the download.
    """
    if folder := os.environ.get("FASTTUCKER_DATA"):
        for name in ("nyc_taxi.npz", "nyc_taxi.mat"):
            if (path := Path(folder, name)).is_file():
                return read(path, missing=0)
    cache = pooch.os_cache("fasttucker")
    return read(pooch.retrieve(_NYC_TAXI_URL, _NYC_TAXI_SHA256, "nyc_taxi.mat", cache), missing=0)
