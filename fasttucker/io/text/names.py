"""What a column's name says about it."""

import re

# From coarse to fine.
TIME_WORDS = (
    *("year", "quarter", "month", "week", "date", "day", "datetime", "timestamp", "period"),
    *("hour", "minute", "second", "time", "timestep", "step", "slot", "t"),
)
# Y1961, X2000 and 1990 [YR1990].
DRESSED_YEAR = r"(?i)^(?:[xy]|yr|fy)?((?:1[89]|20)\d\d)(?: \[yr\1\])?$"


def time_rank(name: str) -> int:
    """A name's place in `TIME_WORDS`, from 1, if it is called like a time, and else 0."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    ranks = [rank for rank, word in enumerate(TIME_WORDS, 1) if word in words]
    return ranks[0] if words == ["t"] or {*words} & {*TIME_WORDS[:-1]} else 0


def is_year(name: str) -> bool:
    """Whether numbers such as 2001 are years under this name, which may be none, and not IDs."""
    words = r"years?|yr|yyyy|fy|season|jahr|jaar|ann[ée]e|a[nñ]o|anno|år|aar|rok|vuosi|год|年份?"
    return bool(re.search(rf"(?i)(^|[\W_])({words})($|[\W_])|^(unnamed|index$|variable)", name))


def names_variables(name: str) -> bool:
    words = "parameter|param|variable|pollutant|indicator|measure|metric|analyte|element"
    return re.fullmatch(words, name.strip().lower()) is not None


def is_identifier(name: str) -> bool:
    words = r"#|id|code|no|nr|station|site|sensor|location|user|item|zone|device"
    words += r"|subject|patient|participant|customer|plot|[ijk]|mode\d"
    return bool(re.search(rf"(?i)(^|[\W_])({words})$|(?-i:[a-z]I[dD]$)", name.strip()))


def is_measure(name: str) -> bool:
    """Whether numbers under this name may be a quantity, and not IDs, times or row numbers."""
    return not (is_identifier(name) or time_rank(name) or name.startswith("Unnamed"))
