"""The predictors that a fit blends. A new one is a file here and a line in `REGISTRY`."""

from importlib import import_module

from fasttucker.completion.components.protocol import Component
from fasttucker.completion.options import NETWORKS

# Name in reports and model files: (module.Class, the models that try it), in order of fitting.
REGISTRY: dict[str, tuple[str, tuple[str, ...]]] = {
    "means": ("additive.Means", ("auto", "interpolate")),
    "local": ("additive.Local", ("auto", "interpolate")),
    "seasonal": ("additive.Seasonal", ("auto", "interpolate")),
    "bayes": ("bayes.Bayes", ("auto", "bayes")),
    "levels": ("levels.Levels", ("auto",)),
    **{name: ("paper.PaperModel", (name,)) for name in NETWORKS},
    "linear": ("linear.Linear", ("auto", "interpolate")),
    "fallback": ("linear.Linear", ()),  # For new data that the fitted components fail on.
    "similar": ("similar.Similar", ("auto",)),
    "learned": ("learned.Learned", ("auto",)),
}
# The quick, all-round component by whose errors rival structures are compared.
JUDGE = "local"


def component_class(name: str) -> type[Component]:
    """Imported on first use, so that only the papers' models load torch."""
    module, _, attribute = REGISTRY[name][0].partition(".")
    return getattr(import_module(f"{__name__}.{module}"), attribute)


def components_of(model: str) -> list[str]:
    return [name for name, (_, models) in REGISTRY.items() if model in models]
