"""From the text of the flags to the library's settings, checked before anything is fitted."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from fasttucker.cli import summary
from fasttucker.completion.completer import Completer
from fasttucker.io.atomic import atomic, check_writable
from fasttucker.io.features import read_features
from fasttucker.io.labels.labelled import Labelled
from fasttucker.io.options import ReadOptions
from fasttucker.io.read import open_source
from fasttucker.io.source import Source
from fasttucker.io.write import check_format, format_of


def new_completer(
    rank: str | None, bounds: list[str] | None, kinds: list[str] | None, extra: list[str] | None,
    **given: Any,
) -> Completer:  # fmt: skip
    options = {name: setting for name, setting in given.items() if setting is not None}
    if rank is not None:
        ranks = _numbers(rank, int, "--rank must be a whole number, or one per mode")
        options["rank"] = ranks[0] if len(ranks) == 1 else ranks
    if bounds:
        options["bounds"] = _by_variable("--bounds", bounds, _limits)
    if kinds:
        pairs = [
            part for text in kinds for part in (text.split(",") if text.count("=") > 1 else [text])
        ]
        options["kinds"] = _by_variable("--kinds", pairs, str)
    for setting in extra or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {setting!r}")
        try:
            options[name.replace("-", "_")] = ast.literal_eval(text)
        except (SyntaxError, ValueError):
            options[name.replace("-", "_")] = {"true": True, "false": False}.get(text, text)
    return Completer(**options)


def saved_completer(path: Path, device: str | None, seed: int = 0, **unused: Any) -> Completer:
    for name in (name for name, setting in unused.items() if setting):
        flag = "--set" if name == "extra" else f"--{name}"
        raise ValueError(f"{flag} is for fitting, and does not apply to a saved model")
    return Completer.load(path, device)


def open_for(
    completers: Sequence[Completer], path: Path, layout: ReadOptions, features: list[str] | None
) -> Source:
    """Read a file as the completers need it, and give them the tables of its features."""
    first = completers[0]
    layout = first.read_options(**vars(layout))
    with summary.status("reading"):
        source = first.open(path, **vars(layout)) if first.is_fitted else open_source(path, layout)
        tables = dict(
            read_features(file, mode, source.data.axes, layout.encoding)
            for mode, file in feature_files(features)
        )
    for completer in completers if tables else ():
        completer.options = replace(completer.options, features=tables)
    return source


def feature_files(features: list[str] | None) -> list[tuple[str | None, Path]]:
    """Each file with its mode, if that is named."""
    parts = [
        ("", "", text) if Path(text).exists() else text.partition("=") for text in features or ()
    ]
    return [(mode or None, Path(file)) if file else (None, Path(mode)) for mode, _, file in parts]


def check_outputs(
    inputs: Sequence[Path | None],
    outputs: Sequence[Path],
    plot: Path | None = None,
    overwrite: bool = False,
    features: list[str] | None = None,
) -> None:
    if plot is not None:
        check_format(plot, (".png", ".svg", ".pdf"), "a plot")
        import_module("fasttucker.plots")
        if plot.resolve() in [output.resolve() for output in outputs]:
            raise ValueError("--plot and --output name the same file")
    read = [*filter(None, inputs), *(file for _, file in feature_files(features))]
    existing = [other for other in map(Path.expanduser, read) if other.exists()]
    for path in map(Path.expanduser, filter(None, (*outputs, plot))):
        check_writable(path)
        if not overwrite and path.exists() and any(map(path.samefile, existing)):
            raise ValueError(f"{path} is an input; give --overwrite to replace it")


def draw(
    path: Path | None, completer: Completer, data: Labelled, level: float | None = None
) -> None:
    if path is not None:
        figure = import_module("fasttucker.plots").overview(completer, data, level or 0.9)
        with atomic(path) as draft:
            figure.savefig(draft, format=format_of(path)[1:], dpi=120)


def _by_variable(flag: str, texts: list[str], convert: Callable[[str], Any]) -> Any:
    """One setting for all the variables, or a dict of some by name."""
    settings = {name: convert(text) for name, _, text in (x.rpartition("=") for x in texts)}
    if "" in settings and len(texts) > 1:
        raise ValueError(f"give {flag} once for all the variables, or with a NAME= each time")
    return settings.get("", settings)


def _limits(text: str) -> tuple[float | None, ...]:
    problem = "--bounds must be LOW,HIGH, of which one may be left out"
    limits = _numbers(text, lambda x: float(x) if x else None, problem)
    if len(limits) != 2:
        raise ValueError(f"{problem}, not {text!r}")
    return limits


def _numbers(text: str, convert: Any, problem: str) -> tuple[Any, ...]:
    try:
        return tuple(convert(part) for part in text.split(","))
    except ValueError:
        raise ValueError(f"{problem}, not {text!r}") from None
