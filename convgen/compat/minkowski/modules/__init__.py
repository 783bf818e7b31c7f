"""MinkowskiEngine's ready-made blocks."""

from convgen.compat.minkowski.modules import resnet_block

__all__ = ["resnet_block"]
