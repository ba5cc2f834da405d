"""What a column's name says about it."""

import re

# From coarse to fine.
TIME_WORDS = (
    *("year", "quarter", "month", "week", "date", "day", "datetime", "timestamp", "period"),
    *("hour", "minute", "second", "time", "timestep", "step", "slot", "t"),
)


def time_rank(name: str) -> int | None:
    """A name's place in `TIME_WORDS`, if it is called like a time."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    ranks = [TIME_WORDS.index(word) for word in words if word in TIME_WORDS]
    return min(ranks) if ranks and (words == ["t"] or set(words) & set(TIME_WORDS[:-1])) else None


def is_identifier(name: str) -> bool:
    words = r"id|code|no|nr|station|site|sensor|location|user|item|zone|device|subject|[ijk]|mode\d"
    return bool(re.search(rf"(?i)(^|[\W_])({words})$|(?-i:[a-z]I[dD]$)", name.strip()))
