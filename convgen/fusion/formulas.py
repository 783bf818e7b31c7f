"""Writes a part of the graph as the expression and the operands of a convolution."""

import itertools
from collections.abc import Sequence

import torch
from torch import fx

from convgen.codegen.specs import epilogue, expressions
from convgen.fusion.nodes import Convolution, PerChannel, value_of
from convgen.fusion.operators import Part

MOST_NODES = 48


def adding(convolution: Convolution, key: str, part: Part) -> Convolution:
    """Operands are named by their order, so that equal blocks give equal specs."""
    taken, names = list(convolution.keys.get("operands") or ()), dict[fx.Node | PerChannel, str]()
    fresh = (name for index in itertools.count() if (name := f"t{index}") not in taken)

    def text(part: Part, bare: bool = True) -> str:
        if isinstance(part, fx.Node | PerChannel):
            return names.get(part) or names.setdefault(part, next(fresh))
        if not isinstance(part, tuple):
            return str(part) if bare or isinstance(part, str) or part >= 0 else f"({part})"
        function, *arguments = part
        if function.isidentifier():
            return f"{function}({', '.join(map(text, arguments))})"
        joined = f" {function} ".join(text(one, bare=False) for one in arguments)
        return joined if bare else f"({joined})"

    keys = {key: text(part), "operands": [*taken, *names.values()]}
    return convolution.adding({epilogue.argument(name): tensor for tensor, name in names.items()}, **keys)


def filled(part: Part, parts: dict[fx.Node, Part]) -> Part:
    if isinstance(part, tuple):
        return part[0], *(filled(one, parts) for one in part[1:])
    return parts.get(part, part) if isinstance(part, fx.Node) else part


def is_too_long(part: Part) -> bool:
    return _size(part, expressions.MAX_LETTERS) >= expressions.MAX_LETTERS


def _size(part: Part, most: int) -> int:
    """Its leaves, counted no further than `most`: each value that is used twice doubles them."""
    size = 0
    for one in part[1:] if isinstance(part, tuple) else ():
        size += _size(one, most - size) if size < most else 0
    return size or 1


def ends_a_gradient(covered: Sequence[fx.Node]) -> bool:
    """A comparison can do that. A fused node would not: its result needs a gradient if any of its tensors does."""
    tests = (one for one in covered if value_of(one).dtype == torch.bool)
    is_cut = any(value_of(side).requires_grad for test in tests for side in test.all_input_nodes)
    return is_cut and not value_of(covered[-1]).requires_grad
