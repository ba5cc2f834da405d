"""The commands and their help. Each hands its arguments to the function of the same name."""

import inspect
import re
import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import fasttucker
from fasttucker.cli import arguments as a

# Rich would double the time that help takes.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def with_flags(text: str) -> str:
    """A message with its keywords, which stand in backticks, as the command line spells them."""
    commands = (command.callback for command in app.registered_commands)
    keywords = {name for run in commands if run for name in inspect.signature(run).parameters}

    def flag(found: re.Match[str]) -> str:
        name = found[1].replace("_", "-")
        setting = found[2]
        if found[1] not in keywords:
            return found[0]
        if setting == "False":
            return "--month-first" if name == "day-first" else f"--no-{name}"
        return f"--{name}" + ("" if setting in (None, "True") else " " + setting.strip("'"))

    return re.sub(r"`(\w+)(?:=([^`]+))?`", flag, text)


def _run(module: str, task: str, arguments: dict[str, Any]) -> None:
    # The report has the reader's notes.
    with warnings.catch_warnings(action="ignore", category=fasttucker.ReadWarning):
        getattr(import_module(f"fasttucker.cli.{module}"), task)(**arguments)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fasttucker {fasttucker.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fill in the missing entries of tables and tensors."""


@app.command()
def demo(plot: a.Plot = None, json: a.Json = False) -> None:
    """Compare three models on a made-up traffic tensor."""
    _run("demo", "demo", locals())


@app.command()
def doctor() -> None:
    """Show the versions and devices, and check every kernel."""
    _run("doctor", "doctor", {})


@app.command()
def impute(
    data: a.Data, output: a.Output, overwrite: a.Overwrite = False, plot: a.Plot = None,
    json: a.Json = False,
    modes: a.Modes = None, value: a.Value = None, time: a.Time = None, missing: a.Missing = None,
    sentinels: a.Sentinels = True, decimal: a.Decimal = None, day_first: a.DayFirst = None,
    case_sensitive: a.CaseSensitive = False, encoding: a.Encoding = "utf-8", sheet: a.Sheet = None,
    add_rows: a.AddRows = "steps", max_gap: a.MaxGap = None, interval: a.Interval = None,
    marks: a.Marks = True, samples: a.Samples = None, model_file: a.ModelFile = None,
    model: a.Model = None, effort: a.Effort = None, metric: a.Metric = None,
    bounds: a.Bounds = None, kinds: a.Kinds = None, features: a.Features = None,
    rank: a.Rank = None, transform: a.Transform = None, tune: a.Tune = None,
    epochs: a.Epochs = None, seed: a.Seed = 0, device: a.Device = None, extra: a.Set = None,
) -> None:  # fmt: skip
    """Fill the gaps in a file, and write it back in the same form.

    \b
    fasttucker impute readings.csv --modes site,date --value level -o filled.csv
    """
    _run("tasks", "impute", locals())


@app.command()
def fit(
    data: a.Data, output: a.Output, overwrite: a.Overwrite = False, plot: a.Plot = None,
    json: a.Json = False,
    modes: a.Modes = None, value: a.Value = None, time: a.Time = None, missing: a.Missing = None,
    sentinels: a.Sentinels = True, decimal: a.Decimal = None, day_first: a.DayFirst = None,
    case_sensitive: a.CaseSensitive = False, encoding: a.Encoding = "utf-8", sheet: a.Sheet = None,
    model: a.Model = None, effort: a.Effort = None, metric: a.Metric = None,
    bounds: a.Bounds = None, kinds: a.Kinds = None, features: a.Features = None,
    rank: a.Rank = None, transform: a.Transform = None, tune: a.Tune = None,
    epochs: a.Epochs = None, seed: a.Seed = 0, device: a.Device = None, extra: a.Set = None,
) -> None:  # fmt: skip
    """Fit a model and save it.

    \b
    fasttucker fit readings.csv --modes site,date --value level -o model.safetensors
    """
    _run("tasks", "fit", locals())


@app.command()
def update(
    model: a.Saved, data: a.Data, output: a.Elsewhere = None, overwrite: a.Overwrite = False,
    json: a.Json = False,
    modes: a.Modes = None, value: a.Value = None, time: a.Time = None, missing: a.Missing = None,
    sentinels: a.Sentinels = True, decimal: a.Decimal = None, day_first: a.DayFirst = None,
    case_sensitive: a.CaseSensitive = False, encoding: a.Encoding = "utf-8", sheet: a.Sheet = None,
    features: a.Features = None, device: a.Device = None,
    refit: a.Refit = True,
) -> None:  # fmt: skip
    """Take new data into a saved model.

    \b
    fasttucker update model.safetensors today.csv
    """
    _run("tasks", "update", locals())


@app.command()
def predict(
    model: a.Saved,
    queries: Annotated[Path, typer.Argument(help="A table of labels, or a list of coordinates.")],
    output: a.Output, overwrite: a.Overwrite = False, json: a.Json = False,
    interval: a.Interval = None, day_first: a.DayFirst = None, encoding: a.Encoding = "utf-8",
    sheet: a.Sheet = None, unknown: a.Unknown = "error", device: a.Device = None,
) -> None:  # fmt: skip
    """Predict the entries that a file names, with a saved model.

    \b
    fasttucker predict model.safetensors queries.csv -o answers.csv
    """
    _run("tasks", "predict", locals())


@app.command()
def forecast(
    model: a.Saved, output: a.Output,
    steps: Annotated[int, a.option("How many time steps.", metavar="N")],
    overwrite: a.Overwrite = False, json: a.Json = False, interval: a.Interval = None,
    given: a.Given = None, device: a.Device = None,
) -> None:  # fmt: skip
    """Write the next steps of every series, with a saved model.

    \b
    fasttucker forecast model.safetensors --steps 24 -o tomorrow.csv
    """
    _run("tasks", "forecast", locals())


@app.command()
def evaluate(
    data: a.Data,
    observed: Annotated[float, typer.Option(help="The share of entries to fit on.")] = 0.8,
    gaps: Annotated[
        str, typer.Option(help="Hide gaps like the data's own, or random, fibres or blocks.")
    ] = "auto",
    gap_mode: Annotated[a.Text, a.option("Gaps run along it; the longest by default.")] = None,
    gap_length: Annotated[int | None, a.option("Of a block; 5% of the mode by default.")] = None,
    split_seed: Annotated[int, typer.Option(help="Decides which entries are hidden.")] = 42,
    plot: a.Plot = None, json: a.Json = False,
    modes: a.Modes = None, value: a.Value = None, time: a.Time = None, missing: a.Missing = None,
    sentinels: a.Sentinels = True, decimal: a.Decimal = None, day_first: a.DayFirst = None,
    case_sensitive: a.CaseSensitive = False, encoding: a.Encoding = "utf-8", sheet: a.Sheet = None,
    model: a.Models = None, effort: a.Effort = None, metric: a.Metric = None,
    bounds: a.Bounds = None, kinds: a.Kinds = None, features: a.Features = None,
    rank: a.Rank = None, transform: a.Transform = None, tune: a.Tune = None,
    epochs: a.Epochs = None, seed: a.Seed = 0, device: a.Device = None, extra: a.Set = None,
) -> None:  # fmt: skip
    """Hide some known entries, and score models on them.

    \b
    fasttucker evaluate taxi.npz --model auto --model kabin --observed 0.1
    """
    _run("comparison", "evaluate", locals())
