"""The commands' arguments and help. Each hands its arguments to the task of the same name."""

import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

import fasttucker

# Rich would double the time that help takes.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_MODELS = "auto, bayes, interpolate, kabin, neutucf, cp, tgl, costco, ncf or neumf"


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Text = str | None
Data = Annotated[
    Path, typer.Argument(help="A table (CSV, TSV, Parquet), a list of entries, .npy, .npz or .mat.")
]
Output = Annotated[Path, _option("The file to write.", "--output", "-o", metavar="FILE")]
Overwrite = Annotated[bool, _option("Allow the output to replace an input.", "--overwrite")]
Json = Annotated[bool, _option("Print the report as JSON.", "--json")]
Plot = Annotated[Path | None, _option("Draw the fit to a .png, .svg or .pdf.", metavar="FILE")]
Modes = Annotated[Text, _option("The columns of labels, such as site,date.", metavar="A,B")]
Value = Annotated[
    Text, _option("The columns to fill, or the array in a .mat or .npz.", metavar="A,B")
]
Time = Annotated[Text, _option("The mode that is time: a name or number.", metavar="MODE")]
Missing = Annotated[
    list[str] | None,
    _option("A value that marks a gap, such as 0; repeatable.", metavar="X"),
]
Decimal = Annotated[Text, _option("The decimal mark, if it is unclear.", metavar=".|,")]
DayFirst = Annotated[bool | None, _option("How to read 01/02/2024.", "--day-first/--month-first")]
CaseSensitive = Annotated[bool, _option("Keep Co and CO apart.", "--case-sensitive")]
Encoding = Annotated[str, _option("Of a text file; utf-8 by default.", metavar="NAME")]
AddRows = Annotated[
    str,
    _option(
        "steps (default): the missing times of series that exist. none: only empty cells. "
        "all: every combination of labels.",
        metavar="WHICH",
    ),
]
MaxGap = Annotated[
    Text, _option("Leave longer gaps empty: steps, or a duration like 6h.", metavar="N")
]
Interval = Annotated[
    float | None, _option("Add intervals of this level, such as 0.9.", metavar="LEVEL")
]
Marks = Annotated[bool, _option("Mark the filled cells (default).")]
Model = Annotated[str, _option(f"{_MODELS}; auto by default.", metavar="NAME")]
Models = Annotated[list[str] | None, _option(f"{_MODELS}; repeatable.", metavar="NAME")]
Rank = Annotated[Text, _option("One number, or one per mode: 4,9,3.", metavar="N")]
Transform = Annotated[str, _option("auto, none, sqrt, log or log1p.", metavar="NAME")]
Bounds = Annotated[Text, _option("Limits for fills, such as 0,100 or 0,", metavar="LOW,HIGH")]
Epochs = Annotated[int | None, _option("At most, for the papers' models.", metavar="N")]
Set = Annotated[
    list[str] | None,
    _option("Any other Completer option, such as lr=0.01; repeatable.", "--set", metavar="K=V"),
]
Seed = Annotated[int, _option("Of the model; 0 by default.", metavar="N")]
Device = Annotated[Text, _option("For the papers' models, such as cuda.", metavar="NAME")]


def _run(task: str, arguments: dict[str, Any]) -> None:
    run = getattr(import_module("fasttucker.cli.tasks"), task)
    # The report has the reader's notes.
    with warnings.catch_warnings(action="ignore", category=fasttucker.ReadWarning):
        run(**arguments)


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
def demo(plot: Plot = None, json: Json = False) -> None:
    """Compare three models on a made-up traffic tensor."""
    _run("demo", locals())


@app.command()
def doctor() -> None:
    """Show the versions and devices, and check every kernel."""
    import_module("fasttucker.cli.doctor").doctor()


@app.command()
def impute(
    data: Data, output: Output, overwrite: Overwrite = False, plot: Plot = None, json: Json = False,
    modes: Modes = None, value: Value = None, time: Time = None, missing: Missing = None,
    decimal: Decimal = None, day_first: DayFirst = None, case_sensitive: CaseSensitive = False,
    encoding: Encoding = "utf-8",
    add_rows: AddRows = "steps", max_gap: MaxGap = None, interval: Interval = None,
    marks: Marks = True,
    model: Model = "auto", rank: Rank = None, transform: Transform = "auto", bounds: Bounds = None,
    epochs: Epochs = None, seed: Seed = 0, device: Device = None, extra: Set = None,
) -> None:  # fmt: skip
    """Fill the gaps in a file, and write it back in the same form.

    \b
    fasttucker impute readings.csv --modes site,date --value level -o filled.csv
    """
    _run("impute", locals())


@app.command()
def fit(
    data: Data, output: Output, overwrite: Overwrite = False, plot: Plot = None, json: Json = False,
    modes: Modes = None, value: Value = None, time: Time = None, missing: Missing = None,
    decimal: Decimal = None, day_first: DayFirst = None, case_sensitive: CaseSensitive = False,
    encoding: Encoding = "utf-8",
    model: Model = "auto", rank: Rank = None, transform: Transform = "auto", bounds: Bounds = None,
    epochs: Epochs = None, seed: Seed = 0, device: Device = None, extra: Set = None,
) -> None:  # fmt: skip
    """Fit a model and save it for predict.

    \b
    fasttucker fit readings.csv --modes site,date --value level -o model.safetensors
    """
    _run("fit", locals())


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A file that fit wrote.")],
    queries: Annotated[Path, typer.Argument(help="A table of labels, or a list of coordinates.")],
    output: Output, overwrite: Overwrite = False, json: Json = False, interval: Interval = None,
    day_first: DayFirst = None, encoding: Encoding = "utf-8", device: Device = None,
) -> None:  # fmt: skip
    """Predict the entries that a file names, with a saved model.

    \b
    fasttucker predict model.safetensors queries.csv -o answers.csv
    """
    _run("predict", locals())


@app.command()
def evaluate(
    data: Data,
    observed: Annotated[float, typer.Option(help="The share of entries to fit on.")] = 0.8,
    gaps: Annotated[str, typer.Option(help="Hide random entries, fibres or blocks.")] = "random",
    gap_mode: Annotated[Text, _option("Gaps run along it; the longest by default.")] = None,
    gap_length: Annotated[int | None, _option("Of a block; 5% of the mode by default.")] = None,
    split_seed: Annotated[int, typer.Option(help="Decides which entries are hidden.")] = 42,
    plot: Plot = None, json: Json = False,
    modes: Modes = None, value: Value = None, time: Time = None, missing: Missing = None,
    decimal: Decimal = None, day_first: DayFirst = None, case_sensitive: CaseSensitive = False,
    encoding: Encoding = "utf-8",
    model: Models = None, rank: Rank = None, transform: Transform = "auto", bounds: Bounds = None,
    epochs: Epochs = None, seed: Seed = 0, device: Device = None, extra: Set = None,
) -> None:  # fmt: skip
    """Hide some known entries, and score models on them.

    \b
    fasttucker evaluate taxi.npz --model auto --model kabin --observed 0.1
    """
    _run("evaluate", locals())
