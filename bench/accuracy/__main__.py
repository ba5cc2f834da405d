"""Regenerate the tables of docs/accuracy.md: `python -m bench.accuracy paper`."""

import argparse
import tempfile
from pathlib import Path

from bench.accuracy.defaults import tensors, wild
from bench.accuracy.gaps import effort, gaps
from bench.accuracy.given import given
from bench.accuracy.life import life
from bench.accuracy.new_data import forecasts, new_data, plain_tables
from bench.accuracy.paper import paper, ranks
from bench.accuracy.published import published
from bench.accuracy.seeds import seeds
from bench.accuracy.tables import tables

REPORTS = {
    report.__name__: report
    for report in (
        published,
        gaps,
        seeds,
        effort,
        new_data,
        life,
        given,
        forecasts,
        plain_tables,
        paper,
        ranks,
        tensors,
        wild,
        tables,
    )
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("reports", nargs="+", choices=REPORTS)
parser.add_argument("--keep", type=Path, help="keep each result here, and reuse those it has")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    for name in arguments.reports:
        REPORTS[name](arguments.keep or Path(scratch))
