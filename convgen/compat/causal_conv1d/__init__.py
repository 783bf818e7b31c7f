"""The package causal-conv1d 1.7.0, for any width, channel count, layout and device."""

from convgen.compat import installing
from convgen.compat.causal_conv1d import causal_conv1d_interface, causal_conv1d_varlen, cpp_functions
from convgen.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__version__ = "1.7.0"
__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_interface",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "cpp_functions",
    "install",
]


def install() -> None:
    """Makes `import causal_conv1d` give this package. Call it before a model's module loads."""
    installing.install(__name__, "causal_conv1d")
