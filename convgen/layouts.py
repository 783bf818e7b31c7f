"""Moves the weights of a model's convolutions to channels last. `Module.to` can do that for one rank at a time only."""

from collections.abc import Iterable

from torch import nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import is_parametrized

from convgen import layer_bases
from convgen.codegen.errors import SpecError
from convgen.codegen.planning.view import dense_strides

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d, layer_bases.TransposedConvolution)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, layer_bases.Convolution, *_TRANSPOSED)


def weights(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    """With the parameters from which one is computed, as under weight norm."""
    found = []
    for layer in (module for module in modules if isinstance(module, _CONVOLUTIONS)):
        owner = layer.get_submodule("parametrizations.weight") if is_parametrized(layer, "weight") else layer
        for weight in owner.parameters(recurse=False):
            if is_lazy(weight) or type(weight) is not nn.Parameter:
                raise SpecError(
                    f"channels_last cannot move a weight that is a {type(weight).__name__}. Convert the model after "
                    "its lazy layers have run once, and before it is sharded or quantised."
                )
            found += [weight] * (weight.ndim > 2)
    return found


def to_channels_last(weight: nn.Parameter) -> None:
    """It stays the same object, so ties hold. Axes of one cell move too, since PyTorch tells a layout by them."""
    strides = dense_strides(weight.shape, channels_last=True)
    weight.data = weight.new_empty_strided(weight.shape, strides).copy_(weight.data)
    if weight.grad is not None:
        weight.grad = weight.grad.new_empty_strided(weight.shape, strides).copy_(weight.grad)
