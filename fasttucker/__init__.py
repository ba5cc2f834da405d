"""Fill in the missing entries of sparse tensors."""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi load on first use, so that the command line does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# These need extras, which a star import must not.
__all__ = [name for name in __all__ if name not in ("plots", "Imputer")]
