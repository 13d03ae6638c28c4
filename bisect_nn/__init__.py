"""Finds the op that makes a model give one answer on one runtime, and another on the next."""

import lazy_loader

__version__ = "0.1.0"
# The public names are in __init__.pyi, and load on first use: `--help` and the workers need none of them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
