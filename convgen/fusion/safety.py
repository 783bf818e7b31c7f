"""Whether a fused convolution does just what the nodes that it covers did."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from convgen.codegen.errors import SpecError
from convgen.fusion import operators
from convgen.fusion.nodes import Convolution, changes_state, name_of, value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing
from convgen.runtime.pytorch import graph_node

# They may return a tensor's own memory, and yet change nothing.
VIEWS = (
    *(operator.getitem, torch.chunk, torch.split, "chunk", "split", "unbind", "permute", "transpose", "detach"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("contiguous", "to", "float", "type_as"),
)
# PyTorch's gradients of these need their results, so no program changes those in place.
KEEP_RESULT = ("relu", "sigmoid", "tanh", "exp", "sqrt", "rsqrt")
NEEDED_LATER = "the fused backward pass would need a tensor that the program may overwrite"
_UPDATE_STATISTICS = (F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm)


def giving_the_same(fused: Convolution, last: fx.Node) -> tuple[Convolution, Tensor] | None:
    """With the layout of that node, and its value on the graph's fake tensors.

    That rules out a larger result, type promotion and whatever convgen refuses.
    """
    expected = value_of(last)
    if not isinstance(expected, torch_internals.TRACED_TYPES):
        return None
    for option in (fused, fused.adding({}, channels_last=True), fused.adding({}, channels_last=False)):
        try:
            with torch.no_grad():
                got: Tensor = option.evaluated()
        except SpecError:
            return None
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return None
        if operators.lies_alike(got, expected):
            return option, expected
        if last.target is operator.getitem and operators.order_of(got) == operators.order_of(expected):
            return option, got.requires_grad_(expected.requires_grad)  # a crop had gaps
    return None


def nothing_changes_between(covered: Sequence[fx.Node]) -> bool:
    """The fused node reads its tensors later than these did, so no mutation or change of mode may lie on the way."""
    node, tensors = covered[0], list[Any]()
    while node is not covered[-1]:
        if node in covered:
            tensors += [value_of(one) for one in node.all_input_nodes if one not in covered]
        elif node.target not in VIEWS:
            touched = (one for one in node.all_input_nodes if any(share_memory(value_of(one), t) for t in tensors))
            if not _gives_a_value(node) or not all(only_reads(node, one) for one in touched):
                return False
        node = node.next
    return True


def stays_unchanged(tensor: fx.Node, after: fx.Node) -> bool:
    """Whether the rest of the graph leaves its memory alone, as it must once a backward pass needs it."""
    later = (
        (user, alias) for alias in _aliases(tensor) for user in alias.users if user > after and user.op != "output"
    )
    return all(user.target in VIEWS or only_reads(user, alias) for user, alias in later)


def can_be_kept(tensor: fx.Node, covered: Sequence[fx.Node]) -> bool:
    """By the fused node, for its backward pass. Code outside the graph may change what PyTorch did not keep."""
    aliases = _aliases(tensor)
    is_outside = any(one.op == "placeholder" or any(user.op == "output" for user in one.users) for one in aliases)
    is_parameter = any(isinstance(value_of(one), torch.nn.Parameter) for one in aliases)
    is_kept = any(_keeps(user, tensor) for user in tensor.users if user in covered)
    return (is_kept or is_parameter or not is_outside) and stays_unchanged(tensor, covered[-1])


def _keeps(node: fx.Node, tensor: fx.Node) -> bool:
    """Whether PyTorch's gradient of a pointwise node needs that input."""
    part = operators.part_of(node)
    if not (isinstance(part, tuple) and value_of(node).requires_grad):
        return False
    if name_of(node) == "batch_norm":
        return True
    if part[0] == "*" or (part[0] == "/" and part[1] is tensor):
        return any(value_of(one).requires_grad for one in node.all_input_nodes if one is not tensor)
    return part[0] not in ("+", "-", *KEEP_RESULT)


def _aliases(tensor: fx.Node) -> list[fx.Node]:
    aliases, value = [tensor], value_of(tensor)
    for alias in aliases:
        near = (*alias.all_input_nodes, *alias.users)
        aliases += [one for one in near if one not in aliases and share_memory(value_of(one), value)]
    return aliases


def _gives_a_value(node: fx.Node) -> bool:
    """Unlike a node that changes a mode, or a tensor that it does not return."""
    is_several = node.target is graph_node.run or name_of(node) in ("var_mean", "std_mean")
    return is_several or isinstance(value_of(node), Tensor | torch.SymInt | torch.SymFloat | int | float)


def only_reads(node: fx.Node, source: fx.Node) -> bool:
    """An operator that changes a tensor returns it, or returns no tensor, as the graph's output does."""
    value = value_of(node)
    if changes_state(node) or (node.target in _UPDATE_STATISTICS and node.args[:1] != (source,)):
        return False
    # Other libraries' operators and whole subgraphs keep no such rule.
    is_known = node.op != "call_module" and getattr(node.target, "namespace", "aten") == "aten"
    return is_known and _gives_a_value(node) and not share_memory(value, value_of(source))


def share_memory(first: Any, second: Any) -> bool:
    """Or may do so: the tensors of `torch.func` do not show their memory."""
    if isinstance(first, tuple | list):
        return any(share_memory(second, one) for one in first)
    if isinstance(second, tuple | list):
        return share_memory(second, first)
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return not routing.are_traced([first, second]) or first.untyped_storage() is second.untyped_storage()
