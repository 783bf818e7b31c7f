"""Other libraries' arguments and weight layouts, translated into convgen's."""

from convgen.compat import causal_conv1d, haiku, minkowski, spconv, theano

__all__ = ["causal_conv1d", "haiku", "minkowski", "spconv", "theano"]
