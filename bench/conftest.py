"""Options, and the closing table. Ratios compare each contender's fastest round."""

import itertools
from pathlib import Path

import pytest

SUITES = {"wide": "the wide benchmark", "scale": "the full-size cases"}


def pytest_addoption(parser):
    for suite, description in SUITES.items():
        parser.addoption(f"--{suite}", action="store_true", help=f"run {description} instead")
    parser.addoption("--table", type=Path, help="also write the closing table to this file")


def pytest_configure(config):
    config.option.benchmark_quiet = True


def pytest_collection_modifyitems(config, items):
    chosen = {f"test_{suite}" for suite in SUITES if config.getoption(suite)}
    optional = {f"test_{suite}" for suite in SUITES}
    items[:] = [
        i for i in items if (i.path.stem in chosen if chosen else i.path.stem not in optional)
    ]


def _rate(result):
    return result.extra_info["entries"] / result.stats.min


def _megabytes(result):
    memory = result.extra_info["memory"]
    return "" if memory is None else f"{memory / 1e6:,.0f}"


def _row(name, results):
    ours = next((r for r in results if r.extra_info["contender"] == "ours"), None)
    peers = [result for result in results if result is not ours]
    if ours is None:
        return None
    rate, info = _rate(ours), ours.extra_info
    best = max(peers, key=_rate, default=None)
    naive = [_rate(peer) for peer in peers if peer.extra_info["contender"] == "naive"]
    ratio = rate / _rate(best) if best else float("inf")
    missed = " (missed)" if ratio < (info["target"] or 0) else ""
    return ratio, [
        name,
        f"{rate / 1e6:.3g}" if rate < 1e9 else f"{rate / 1e6:.0f}",
        f"{rate / max(naive):.1f}x" if naive else "",
        f"{ratio:.1f}x" if best else "",
        f"{info['target']:g}x{missed}" if info["target"] else "",
        best.extra_info["contender"] if best else "",
        _megabytes(ours) + (f" / {_megabytes(best)}" if best else ""),
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    session = config._benchmarksession
    results = [r for r in session.benchmarks if "contender" in r.extra_info and r.stats.data]
    groups = itertools.groupby(results, key=lambda result: result.group)
    rows = list(filter(None, (_row(name, list(members)) for name, members in groups)))
    if not rows:
        return
    session.groups = []  # This table replaces pytest-benchmark's one for each case.
    session.display = lambda reporter: session.finish()
    if config.getoption("wide"):
        rows.sort(key=lambda row: row[0])
    header = [
        "Case",
        "M entries/s",
        "To naive",
        "To best",
        "Target",
        "Best peer",
        "Peak MB, ours / peer",
    ]
    cells = [header, ["---"] * len(header), *(row for _, row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    terminalreporter.section("speed")
    for row in cells:
        terminalreporter.write_line("  ".join(map(str.ljust, row, widths)))
    if path := config.getoption("table"):
        path.write_text("".join(f"| {' | '.join(row)} |\n" for row in cells))
