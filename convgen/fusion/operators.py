"""PyTorch's pointwise operators, as parts of an epilogue."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from convgen.codegen.specs.expressions import NAMED
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.fusion.nodes import PerChannel, value_of

# A tensor, a number, or a tuple of a function of `FUNCTIONS` and its arguments.
Part = Any

_SIGNS = {"pow": "**", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_IN_PLACE = ("iadd", "isub", "imul", "itruediv", "ipow")


def part_of(node: fx.Node) -> Part | None:
    """What the node computes from its arguments, or None if no epilogue can."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    is_known = node.op == "call_method" or any(getattr(home, str(name), None) is node.target for home in _HOMES)
    name = str(name)[1:] if name in _IN_PLACE else str(name).removesuffix("_")
    if not is_known or name not in _FORMS or node.target in (torch.batch_norm, "where"):  # those take other arguments
        return None
    try:
        part = _FORMS[name](*node.args, **node.kwargs)
    except TypeError:  # an argument such as `out`
        return None
    return part if _is_plain(part) else None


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


_HOMES = (operator, torch, F)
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
