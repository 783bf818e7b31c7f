"""What the pools need to know of Inductor, which compiles the operators that they hand to PyTorch."""

from torch import Tensor

from convgen.runtime.base import scopes, torch_internals

# It unrolls a max pool up to this window. Past it, it reorders the loops by the layout, and then reports wrong cells.
UNROLLED_TAPS = 24
# It unrolls a shorter reduction and inlines it into each use, so the code for several axes grows as their product.
LOOPED_TERMS = 8


def may_get(tensor: Tensor) -> bool:
    """A transform inside `torch.compile` hides the tensor's type."""
    return isinstance(tensor, torch_internals.TRACED_TYPES) or scopes.for_dynamo.is_raised()
