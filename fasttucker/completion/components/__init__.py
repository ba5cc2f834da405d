"""The predictors that a fit blends. A new one is a file here, and its name in both tables."""

from importlib import import_module

from fasttucker.completion.components.protocol import Component
from fasttucker.completion.options import NETWORKS

# Its name in reports and model files, and its module and class.
REGISTRY = {
    "means": "additive.Means",
    "local": "additive.Local",
    "seasonal": "additive.Seasonal",
    "spectral": "spectral.Spectral",
    "bayes": "bayes.Bayes",
    "levels": "levels.Levels",
    "linear": "linear.Linear",
    "fallback": "linear.Linear",  # For new data that the fitted components fail on.
    "similar": "similar.Similar",
    "learned": "learned.Learned",
} | dict.fromkeys(NETWORKS, "paper.PaperModel")
# The components of a model. Those of one stage are fitted side by side, and see the earlier ones.
STAGES = {
    "auto": ("local means spectral levels linear similar", "bayes seasonal", "learned"),
    "interpolate": ("local means linear", "seasonal"),
}


def component_class(name: str) -> type[Component]:
    """Imported on first use, so that only the papers' models load torch."""
    module, attribute = REGISTRY[name].split(".")
    return getattr(import_module(f"{__name__}.{module}"), attribute)
