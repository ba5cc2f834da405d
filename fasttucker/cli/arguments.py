"""The arguments that several commands take, with their help."""

from pathlib import Path
from typing import Annotated, Any

import typer

_MODELS = "auto, bayes, interpolate, kabin, neutucf, tucker, cp, tgl, costco, ncf or neumf"


def option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


Text = str | None
Texts = list[str] | None

Data = Annotated[
    Path,
    typer.Argument(
        help="A table (CSV, TSV, Parquet, .xlsx), a list of entries, .npy, .npz, .mat or .nc."
    ),
]
Saved = Annotated[Path, typer.Argument(help="A file that fit wrote.")]
Output = Annotated[Path, option("The file to write.", "--output", "-o", metavar="FILE")]
Elsewhere = Annotated[
    Path | None, option("Write here, and keep MODEL as it is.", "--output", "-o", metavar="FILE")
]
Overwrite = Annotated[bool, option("Allow the output to replace an input.", "--overwrite")]
Json = Annotated[bool, option("Print the report as JSON.", "--json")]
Plot = Annotated[Path | None, option("Draw the fit to a .png, .svg or .pdf.", metavar="FILE")]

Modes = Annotated[Text, option("The columns of labels, such as site,date.", metavar="A,B")]
Value = Annotated[Text, option("The columns or arrays to fill.", metavar="A,B")]
Time = Annotated[Text, option("The mode that is time: a name or number.", metavar="MODE")]
Missing = Annotated[Texts, option("A value that marks a gap, such as 0; repeatable.", metavar="X")]
Sentinels = Annotated[bool, option("Take conventional codes such as -9999 for gaps (default).")]
Decimal = Annotated[Text, option("The decimal mark, if it is unclear.", metavar=".|,")]
DayFirst = Annotated[bool | None, option("How to read 01/02/2024.", "--day-first/--month-first")]
CaseSensitive = Annotated[bool, option("Never take Co and CO for one label.", "--case-sensitive")]
Encoding = Annotated[str, option("Of a text file; utf-8 by default.", metavar="NAME")]
Sheet = Annotated[
    Text, option("Of a workbook, or a netCDF group; the largest by default.", metavar="NAME")
]

AddRows = Annotated[
    str,
    option(
        "steps (default): the missing times of series that exist. none: only empty cells. "
        "all: every combination of labels.",
        metavar="WHICH",
    ),
]
MaxGap = Annotated[
    Text, option("Leave longer gaps empty: steps, or a duration like 6h.", metavar="N")
]
Interval = Annotated[
    float | None, option("Add intervals of this level, such as 0.9.", metavar="LEVEL")
]
Marks = Annotated[bool, option("Mark the filled cells (default).")]
Samples = Annotated[
    int | None, option("Write this many random completions, as OUT-1 and so on.", metavar="N")
]
Refit = Annotated[bool, option("Fit again when the record has grown by a quarter (default).")]
Given = Annotated[Path | None, option("Columns that are known for those steps.", metavar="FILE")]
Unknown = Annotated[
    str, option("What a new label gets: error (default) or average.", metavar="NAME")
]
ModelFile = Annotated[Path | None, option("Fill with a saved model; fit none.", metavar="FILE")]

Model = Annotated[Text, option(f"{_MODELS}; auto by default.", metavar="NAME")]
Models = Annotated[Texts, option(f"{_MODELS}; repeatable.", metavar="NAME")]
Effort = Annotated[Text, option("fast, normal (default) or best.", metavar="NAME")]
Metric = Annotated[Text, option("The error to make small: rmse (default) or mae.", metavar="NAME")]
Bounds = Annotated[
    Texts,
    option("Limits for fills, such as 0, or rh=0,100; repeatable.", metavar="[NAME=]LOW,HIGH"),
]
Kinds = Annotated[
    Texts,
    option(
        "number, angle, cumulative or category, such as wind=angle; repeatable.",
        metavar="[NAME=]KIND",
    ),
]
Features = Annotated[
    Texts,
    option("A table of numbers for each station or the like; repeatable.", metavar="[MODE=]FILE"),
]
Rank = Annotated[Text, option("One number, or one per mode: 4,9,3.", metavar="N")]
Transform = Annotated[Text, option("auto (default), none, sqrt, log or log1p.", metavar="NAME")]
Tune = Annotated[bool | None, option("Search for a paper's model's settings.", "--tune")]
Epochs = Annotated[int | None, option("At most, for the papers' models.", metavar="N")]
Set = Annotated[
    Texts,
    option("Any other Completer option, such as lr=0.01; repeatable.", "--set", metavar="K=V"),
]
Seed = Annotated[int, option("Of the model and of samples; 0 by default.", metavar="N")]
Device = Annotated[Text, option("For the papers' models, such as cuda.", metavar="NAME")]
