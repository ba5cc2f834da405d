"""The formats that suffixes name, and the names of outputs."""

from pathlib import Path

from fasttucker.io.notes import require

ARRAYS = (".npy", ".npz", ".mat")
PARQUET = (".parquet", ".pq")
TEXT = (".csv", ".tsv", ".txt", ".dat", "")
TABLES = (*TEXT, *PARQUET, ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".zst")
_LIBRARIES = {".xlsx": "openpyxl", ".nc": "netCDF4"}


def format_of(path: Path) -> str:
    """The suffix that tells a file's format, past that of any compression."""
    path = path.with_suffix("") if path.suffix in _COMPRESSED else path
    return path.suffix.lower()


def check_format(path: Path, formats: tuple[str, ...], what: str) -> None:
    compressed_binary = path.suffix in _COMPRESSED and format_of(path) not in (*TEXT, ".tns")
    if format_of(path) not in formats or compressed_binary:
        names = ", ".join(filter(None, formats))
        raise ValueError(f"cannot write {what} to {path.name}; use one of {names}")
    if format_of(path) in _LIBRARIES:
        require(_LIBRARIES[format_of(path)])


def numbered(path: Path, count: int) -> list[Path]:
    """Names for several copies: out.csv.gz gives out-1.csv.gz and so on."""
    suffix = "".join(path.suffixes[-2 if path.suffix in _COMPRESSED else -1 :])
    stem = path.name.removesuffix(suffix)
    width = len(str(count))
    return [path.with_name(f"{stem}-{k:0{width}}{suffix}") for k in range(1, count + 1)]
