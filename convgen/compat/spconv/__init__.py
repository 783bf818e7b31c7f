"""spconv 2.3.8's classes, rules and checkpoints, on convgen's sparse ops. Programs use its `pytorch` package."""

import importlib.util
import sys
from types import ModuleType

from convgen.compat import installing
from convgen.compat.spconv import constants, core, pytorch, tensorview, utils
from convgen.compat.spconv.core import ConvAlgo

__version__ = "2.3.8"  # programs read it as a number, so it has nothing else
__all__ = ["ConvAlgo", "constants", "core", "install", "pytorch", "utils"]

SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]


def install() -> None:
    """Makes `import spconv` give this package, and `cumm.tensorview` its stand-in unless cumm is imported already."""
    installing.install(__name__, "spconv")
    if "cumm" not in sys.modules:  # an installed one is built for one CUDA, which is often why spconv had to go
        cumm = ModuleType("cumm")
        cumm.__spec__ = importlib.util.spec_from_loader("cumm", None, is_package=True)
        vars(cumm).update(__path__=[], tensorview=tensorview)
        sys.modules.update({"cumm": cumm, "cumm.tensorview": tensorview})
