"""Draw the README's chart from the tables of docs/benchmarks.md: `python -m bench.chart`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
CASES = {
    "fit kabin, rank 5, batch 1024": "Train KaBiN, rank 5",
    "fit kabin, rank 16, batch 1024": "Train KaBiN, rank 16",
    "fit kabin, rank 8, Netflix's shape, 100M entries": "Train KaBiN on 100M entries",
    "fit cp, rank 10, batch 1024": "Train CP, rank 10",
    "fit neumf, rank 7": "Train NeuMF, rank 7",
    "TGL epoch, 70817×15579×108, rank 16": "Train TGL on 70,817 rows",
    "Gibbs sweep, rank 30, no lags, nyc_taxi 10%": "Bayesian CP, rank 30 (against NumPy)",
    "predict kabin, rank 5, batch 1M": "Predict with KaBiN, rank 5",
    "module kabin, rank 5, batch 65536": "KaBiN in your loop, batch 65,536",
    "module kabin, rank 5, batch 1024": "KaBiN in your loop, batch 1,024",
}


def speed_ups() -> dict[str, float]:
    found, header = {}, []
    for line in (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines():
        cells = re.split(r"\s*\|\s*", line)[1:-1]
        if cells[:1] == ["Case"]:
            header = cells
        elif cells and cells[0] in CASES.keys() - found and "To best" in header:
            found[cells[0]] = float(cells[header.index("To best")].removesuffix("x"))
    return {label: found[case] for case, label in CASES.items()}


ratios = speed_ups()
figure = Figure((7.5, 3.1), layout="constrained")
axes = figure.subplots()
axes.bar_label(axes.barh(*zip(*ratios.items(), strict=True), color="#2b6cb0"), fmt=" %.3gx")
axes.barh(list(ratios), 1, color="#dd6b20", label="the peer")
axes.set_title("Speed against the fastest eager or compiled PyTorch, two CPU cores", fontsize=10)
axes.set(xticks=[], xlim=(0, 1.1 * max(ratios.values())), ylim=(len(ratios) - 0.4, -0.6))
axes.spines[:].set_visible(False)
axes.tick_params(length=0)
axes.legend(loc="lower right", frameon=False)
figure.savefig(DOCS / "speed.png", dpi=110)
