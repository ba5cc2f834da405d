"""The formats that suffixes name, and the names of outputs."""

from pathlib import Path

from fasttucker.io.notes import require

ARRAYS = (".npy", ".npz", ".mat")
PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".txt", ".dat", "")
# What can hold each kind of result. One more number on a line would be read as one more mode.
_OUTPUTS = {
    "a table": (*TEXT, *PARQUET, ".xlsx"),
    "an array": ARRAYS,
    "an array with intervals": (".npz", ".mat"),
    "labelled arrays": (".nc",),
    "entries": (".npz", ".tns", *TEXT),
    "entries with intervals": (".npz",),
}
_COMPRESSED = (".gz", ".bz2", ".zst")
_LIBRARIES = {".xlsx": "openpyxl", ".nc": "netCDF4"}


def format_of(path: Path) -> str:
    """The suffix that tells a file's format, past that of any compression."""
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def check_format(path: Path, formats: tuple[str, ...], what: str) -> None:
    kind = format_of(path)
    if kind not in formats or (path.suffix in _COMPRESSED and kind not in (*TEXT, ".tns")):
        names = ", ".join(filter(None, formats))
        raise ValueError(f"cannot write {what} to {path.name}; use one of {names}")
    if kind in _LIBRARIES:
        require(_LIBRARIES[kind])


def check_output(path: Path, what: str, interval: bool) -> None:
    if interval and f"{what} with intervals" in _OUTPUTS:
        what += " with intervals"
    check_format(path, _OUTPUTS[what], what)


def numbered(path: Path, count: int) -> list[Path]:
    """Names for several copies: out.csv.gz gives out-1.csv.gz and so on."""
    suffix = format_of(path) * (path.suffix in _COMPRESSED) + path.suffix
    stem = path.name[: len(path.name) - len(suffix)]
    return [path.with_name(f"{stem}-{k + 1:0{len(str(count))}}{suffix}") for k in range(count)]
