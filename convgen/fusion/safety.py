"""Whether a fused convolution does just what the nodes that it covers did."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from convgen.codegen.errors import SpecError
from convgen.fusion.nodes import Convolution, value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing
from convgen.runtime.pytorch import graph_node

# They return a tensor's own memory, and yet change nothing.
VIEWS = (operator.getitem, "view", "reshape", "unsqueeze", "expand", "expand_as", "permute", "transpose", "detach")
_UPDATE_STATISTICS = (F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm)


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
    lies_alike = all(guard_or_false(own == wanted) or guard_or_false(size == 1) for size, own, wanted in steps)
    return (got.shape, got.dtype) == (expected.shape, expected.dtype) and lies_alike


def nothing_changes_between(covered: Sequence[fx.Node]) -> bool:
    """The fused node reads its tensors later than these did, so no mutation or change of mode may lie on the way."""
    node, tensors = covered[0], list[Any]()
    while node is not covered[-1]:
        if node in covered:
            tensors += [value_of(one) for one in node.all_input_nodes if one not in covered]
        elif node.target not in VIEWS:
            touched = (one for one in node.all_input_nodes if any(share_memory(value_of(one), t) for t in tensors))
            if not isinstance(value_of(node), Tensor | torch.SymInt) or not all(
                only_reads(node, one) for one in touched
            ):
                return False
        node = node.next
    return True


def stays_unchanged(tensor: fx.Node, after: fx.Node) -> bool:
    """Whether the rest of the graph leaves its memory alone, as it must once a backward pass needs it."""
    aliases, value = [tensor], value_of(tensor)
    for alias in aliases:
        near = (*alias.all_input_nodes, *alias.users)
        aliases += [one for one in near if one not in aliases and share_memory(value_of(one), value)]
    later = ((user, alias) for alias in aliases for user in alias.users if user > after and user.op != "output")
    return all(user.target in VIEWS or only_reads(user, alias) for user, alias in later)


def only_reads(node: fx.Node, source: fx.Node) -> bool:
    """An operator that changes a tensor returns it, or returns no tensor, as the graph's output does."""
    value = value_of(node)
    if node.target in _UPDATE_STATISTICS and node.args[:1] != (source,):
        return False
    # Other libraries' operators and whole subgraphs keep no such rule.
    is_known = node.op != "call_module" and getattr(node.target, "namespace", "aten") == "aten"
    return is_known and isinstance(value, Tensor | torch.SymInt) and not share_memory(value, value_of(source))


def share_memory(first: Any, second: Any) -> bool:
    """Or may do so: the tensors of `torch.func` do not show their memory."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return not routing.are_traced([first, second]) or first.untyped_storage() is second.untyped_storage()
