"""MinkowskiEngine's ready-made blocks."""

from convgen.compat.minkowski.modules import resnet_block, senet_block

__all__ = ["resnet_block", "senet_block"]
