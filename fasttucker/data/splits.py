"""The evaluation protocol: hide known entries, to score a model on them."""

from fasttucker.data.groups import Gaps
from fasttucker.data.observations import Observations


def hide(
    data: Observations,
    observed: float,
    gaps: Gaps = "random",
    seed: int = 42,
    mode: int | None = None,
    length: int | None = None,
) -> tuple[Observations, Observations]:
    """Return the fraction `observed` of the entries, and the rest; see `Observations.split`."""
    if not 0 < observed < 1:
        raise ValueError(f"observed must be between 0 and 1, not {observed}")
    kept, test = data.split(observed, 1 - observed, seed=seed, gaps=gaps, mode=mode, length=length)
    if not len(kept) or not len(test):
        raise ValueError(
            f"observing {observed:g} of {len(data)} entries with {gaps} gaps leaves none to "
            + ("test on" if len(kept) else "fit")
        )
    return kept, test
