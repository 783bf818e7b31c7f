"""PyTorch's pointwise operators, as parts of an expression."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from convgen.codegen.specs.expressions import NAMED
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.fusion.nodes import PerChannel, called, name_of, value_of, written
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing

# A tensor, a number, or a tuple of a function of `FUNCTIONS` and its arguments.
Part = Any

_SIGNS = {"pow": "**", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_COPIES = ("to", "float", "double", "half", "bfloat16", "type_as", "contiguous", "clone", "reshape", "view")
_WITH_SETTINGS = ("batch_norm", "leaky_relu", "elu", "hardtanh", "softplus")
_REDUCTIONS = ("mean", "sum", "var", "std", "var_mean", "std_mean", "norm", "amax", "amin")
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ipow")


def part_of(node: fx.Node) -> Part | None:
    """What the node computes from its arguments, or None if no expression can."""
    name = name_of(node)
    name = name[1:] if name in _IN_PLACE else name.removesuffix("_")
    if name in _COPIES or node.target is laid_out:
        return _copied(node)
    if name not in _FORMS or node.target in (torch.batch_norm, "where"):  # those take other arguments
        return None
    try:
        arguments, keys = fx.node.map_arg(
            (node.args, node.kwargs), setting if name in _WITH_SETTINGS else lambda one: one
        )
        part = _FORMS[name](*arguments, **keys)
    except TypeError:  # an argument such as `out`
        return None
    return part if _is_plain(part) else None


def setting(value: Any) -> Any:
    """A layer's own number, such as `eps`, which `dynamic=True` makes a node. The graph then holds for that number."""
    number = value_of(value) if isinstance(value, fx.Node) else None
    return float(number) if isinstance(number, torch.SymFloat) and not free_unbacked_symbols(number) else value


def laid_out(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """Dense, with its axes in that order in memory."""
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def order_of(tensor: Tensor) -> tuple[int, ...]:
    strides = [torch_internals.example_size(stride) or 0 for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda axis: -strides[axis]))


def as_before(before: fx.Node, node: fx.Node, wanted: Tensor) -> fx.Node:
    """`node`, with the strides of `wanted`."""
    return node if lies_alike(value_of(node), wanted) else written(before, called, laid_out, node, order_of(wanted))


def lies_alike(got: Tensor, wanted: Tensor) -> bool:
    steps = zip(got.shape, got.stride(), wanted.stride(), strict=False)
    return all(guard_or_false(own == other) or guard_or_false(size == 1) for size, own, other in steps)


def is_computed_in(node: fx.Node, like: Tensor) -> bool:
    """Whether a kernel whose tensors are `like` that one can hold the node's value, with no loss."""
    value, part = value_of(node), part_of(node)
    if part is None or not routing.are_traced([value]) or value.shape != like.shape:
        return False
    if isinstance(part, tuple) and FUNCTIONS[part[0]].is_test:
        return bool(value.dtype == torch.bool)
    return value.dtype == like.dtype or (value.dtype == torch.float32 and like.itemsize == 2)


def is_only_reduced(node: fx.Node) -> bool:
    """Whether it is a reduction, or pointwise and read by nothing else. A compiler writes no such tensor."""
    if name_of(node) in _REDUCTIONS or node.target is torch.linalg.vector_norm:
        return True
    changes_another = any(value_of(one) is value_of(node) and len(one.users) > 1 for one in node.all_input_nodes)
    return (
        part_of(node) is not None and not changes_another and bool(node.users) and all(map(is_only_reduced, node.users))
    )


def _copied(node: fx.Node) -> Part | None:
    """Another type or layout changes no value, as long as the type is wide enough, which the callers see to."""
    source: Any = node.args[0] if node.args else None
    before, after = value_of(source) if isinstance(source, fx.Node) else None, value_of(node)
    is_plain = isinstance(before, Tensor) and isinstance(after, Tensor) and before.device == after.device
    if not (is_plain and before is not None and before.is_floating_point() and before.shape == after.shape):
        return None
    return source if name_of(node) != "view" or before.dtype == after.dtype else None  # that one reads the bytes anew


def _is_plain(part: Part) -> bool:
    if isinstance(part, tuple):
        return all(map(_is_plain, part[1:]))
    if isinstance(part, fx.Node):
        return isinstance(value_of(part), Tensor)
    return isinstance(part, PerChannel) or (type(part) in (int, float) and math.isfinite(part))


def _times(part: Part, factor: Part, sign: str = "*") -> Part:
    return part if type(factor) in (int, float) and factor == 1 else (sign, part, factor)


def _batch_norm(
    input: fx.Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,  # noqa: ARG001
    eps: Any = 1e-5,
) -> Part:
    if training is not False:
        return None
    tensors = (running_mean, running_var, weight, bias)
    mean, variance, gain, shift = (one and PerChannel(one, value_of(input).ndim) for one in tensors)
    normal = ("*", ("-", input, mean), _times(("rsqrt", ("+", variance, eps)), gain or 1))
    return ("+", normal, shift) if shift else normal


def _hardtanh(input: Part, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Part:  # noqa: ARG001
    if (min_val, max_val) == (0, 6):  # as `nn.ReLU6` calls it
        return "relu6", input
    return "where", ("<=", input, min_val), min_val, ("where", (">=", input, max_val), max_val, input)


def _clamp(input: fx.Node, min: Part = None, max: Part = None) -> Part:
    """Only where no gradient is needed, since PyTorch's versions differ on that of a tie."""
    if any(isinstance(one, fx.Node) and getattr(value_of(one), "requires_grad", False) for one in (input, min, max)):
        return None
    floored = input if min is None else ("maximum", input, min)
    return floored if max is None else ("minimum", floored, max)


def _dropout(input: Part, p: Any = 0.5, training: Any = True, inplace: bool = False) -> Part:  # noqa: ARG001
    return input if training is False or p == 0 else None


def _named(name: str) -> Callable[..., Part]:
    """For a function that PyTorch has under the same name."""
    count = len(FUNCTIONS[name].slopes)

    def form(*arguments: Part, inplace: bool = False) -> Part:  # noqa: ARG001
        return (name, *arguments[:count]) if all(type(one) is bool for one in arguments[count:]) else None

    return form


_FORMS: dict[str, Callable[..., Part]] = {
    **{name: _named(name) for name in NAMED},
    **{name: lambda input, other, sign=sign: (sign, input, other) for name, sign in _SIGNS.items()},
    **dict.fromkeys(("div", "truediv"), lambda input, other: _times(input, other, "/")),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), _dropout),
    "add": lambda input, other, alpha=1: ("+", input, _times(other, alpha)),
    "sub": lambda input, other, alpha=1: ("-", input, _times(other, alpha)),
    "mul": lambda input, other: _times(input, other),
    "neg": lambda input: ("*", input, -1),
    "square": lambda input: ("**", input, 2),
    "reciprocal": lambda input: ("/", 1, input),
    "gelu": lambda input, approximate="none": ("gelu_tanh" if approximate == "tanh" else "gelu", input),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: ("leaky_relu", input, negative_slope),  # noqa: ARG005
    "elu": lambda input, alpha=1.0, inplace=False: ("elu", input, alpha) if type(inplace) is bool else None,
    "softplus": lambda input, beta=1, threshold=20: ("softplus", input) if (beta, threshold) == (1, 20) else None,
    "prelu": lambda input, weight: (
        "where",
        (">", input, 0),
        input,
        ("*", input, PerChannel(weight, value_of(input).ndim)),
    ),
    "hardtanh": _hardtanh,
    "clamp": _clamp,
    "batch_norm": _batch_norm,
}
