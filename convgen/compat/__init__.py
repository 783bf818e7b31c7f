"""Other libraries' arguments and weight layouts, translated into convgen's."""

from convgen.compat import haiku, minkowski, theano

__all__ = ["haiku", "minkowski", "theano"]
