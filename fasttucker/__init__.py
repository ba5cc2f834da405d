"""Fill in the missing entries of sparse tensors."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fasttucker import metrics as metrics
    from fasttucker import ops as ops
    from fasttucker import plots as plots
    from fasttucker import reference as reference
    from fasttucker.completion.completer import Completer as Completer
    from fasttucker.completion.completer import complete as complete
    from fasttucker.data import datasets as datasets
    from fasttucker.data.observations import Observations as Observations
    from fasttucker.data.readers import read as read
    from fasttucker.models import CP as CP
    from fasttucker.models import NCF as NCF
    from fasttucker.models import TGL as TGL
    from fasttucker.models import CoSTCo as CoSTCo
    from fasttucker.models import KaBiN as KaBiN
    from fasttucker.models import NeuMF as NeuMF
    from fasttucker.models import NeuTucF as NeuTucF
    from fasttucker.training.history import History as History
    from fasttucker.training.loop import fit as fit

__version__ = "0.1.0"

# Names load on first use, so that the command line's help does not wait for torch.
_MODULES = {
    "datasets": "data.datasets",
    "metrics": "metrics",
    "ops": "ops",
    "plots": "plots",
    "reference": "reference",
}
_HOMES = {
    "Completer": "completion.completer",
    "complete": "completion.completer",
    "Observations": "data.observations",
    "read": "data.readers",
    "History": "training.history",
    "fit": "training.loop",
    **dict.fromkeys(("CP", "CoSTCo", "KaBiN", "NCF", "NeuMF", "NeuTucF", "TGL"), "models"),
}
# `plots` needs an extra, so a star import leaves it out.
__all__ = [name for name in (*_HOMES, *_MODULES) if name != "plots"]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{_MODULES[name]}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
