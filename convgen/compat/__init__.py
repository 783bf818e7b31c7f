"""Other libraries' arguments and weight layouts, translated into convgen's. All take and return PyTorch tensors."""

from convgen.compat import haiku, theano

__all__ = ["haiku", "theano"]
