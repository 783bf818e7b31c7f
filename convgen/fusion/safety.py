"""Whether a fused convolution does just what the nodes that it covers did."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from convgen.codegen.errors import SpecError
from convgen.fusion.nodes import Convolution, value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.pytorch import graph_node

# They return a tensor's own memory, and yet change nothing.
_VIEWS = (operator.getitem, "view", "reshape", "unsqueeze", "expand", "expand_as", "permute", "transpose", "detach")


def gives_the_same(fused: Convolution, last: fx.Node) -> bool:
    """On the graph's fake tensors. That rules out a larger result, type promotion and whatever convgen refuses."""
    expected = value_of(last)
    if not isinstance(expected, torch_internals.TRACED_TYPES):
        return False
    try:
        with torch_internals.fake_mode_of(expected), torch.no_grad():
            viewed = fused.with_views(lambda operand: value_of(operand.node).view(operand.shape))
            got: Tensor = graph_node.run(*fx.node.map_arg(viewed.arguments, value_of))
    except SpecError:
        return False
    steps = zip(got.shape, got.stride(), expected.stride(), strict=False)
    return (got.shape, got.dtype) == (expected.shape, expected.dtype) and all(n == 1 or a == b for n, a, b in steps)


def nothing_changes_between(covered: Sequence[fx.Node]) -> bool:
    """The fused node reads its tensors later than these did, so no mutation or change of mode may lie on the way."""
    node, tensors = covered[0], list[Any]()
    while node is not covered[-1]:
        if node in covered:
            tensors += [value_of(one) for one in node.all_input_nodes if one not in covered]
        elif node.target not in _VIEWS:
            touched = (one for one in node.all_input_nodes if any(share_memory(value_of(one), t) for t in tensors))
            if not isinstance(value_of(node), Tensor | torch.SymInt) or not all(
                only_reads(node, one) for one in touched
            ):
                return False
        node = node.next
    return True


def only_reads(node: fx.Node, source: fx.Node) -> bool:
    """An operator that changes a tensor returns it, or returns no tensor, as the graph's output does."""
    value = value_of(node)
    # Other libraries' operators and whole subgraphs keep no such rule.
    is_known = node.op != "call_module" and getattr(node.target, "namespace", "aten") == "aten"
    return is_known and isinstance(value, Tensor | torch.SymInt) and not share_memory(value, value_of(source))


def share_memory(first: Any, second: Any) -> bool:
    both = isinstance(first, Tensor) and isinstance(second, Tensor)
    return both and first.untyped_storage() is second.untyped_storage()
