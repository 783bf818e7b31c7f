"""Follows the pointwise operators after a convolution, and writes them as its epilogue."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import epilogue, epilogue_keys, expressions
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.fusion import operators, safety
from convgen.fusion.nodes import Convolution, PerChannel, value_of
from convgen.fusion.operators import Part
from convgen.runtime.passes import routing

# PyTorch's gradients of these need their results, so no program changes those in place.
_KEEP_RESULT = ("relu", "sigmoid", "tanh", "exp", "sqrt", "rsqrt")
_MOST_NODES = 48


def folds(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    """Longest first. Only the last node of each has users outside it, so no value that is needed goes unwritten."""
    if convolution.keys.get("activation") is not None:
        return
    parts = _follow(node)
    chain = list(parts)
    for end in range(len(chain), 1, -1):
        covered, last = chain[:end], chain[end - 1]
        if all(one.users and set(one.users) <= set(covered) for one in covered[:-1]):
            fused = _with_epilogue(convolution, parts[last], value_of(node))
            if fused and _differentiates_alike(fused, covered):
                yield fused, covered


def _follow(start: fx.Node) -> dict[fx.Node, Part]:
    """Each node that is computed from `start` alone and from other tensors, until one is not pointwise."""
    parts: dict[fx.Node, Part] = {start: epilogue.SUM}
    like, waiting, node = value_of(start), set(start.users), start
    while waiting and len(parts) < _MOST_NODES:
        node = node.next
        if node not in waiting:
            continue
        waiting.remove(node)
        part, value = operators.part_of(node), value_of(node)
        if part is None or not routing.are_traced([value]) or not _is_like(value, like, part):
            break
        # Where it works in place, only the chain's own value may change, and nothing may read that again.
        changed = [one for one in (*parts, *node.all_input_nodes) if safety.share_memory(value, value_of(one))]
        if any(one not in parts or not waiting.isdisjoint(one.users) for one in changed):
            break
        parts[node] = _filled(part, parts)
        waiting |= node.users.keys()
        if _size(parts[node], expressions.MAX_LETTERS) >= expressions.MAX_LETTERS:
            del parts[node]
            break
    return parts


def _is_like(value: Tensor, like: Tensor, part: Part) -> bool:
    is_test = isinstance(part, tuple) and FUNCTIONS[part[0]].is_test
    return value.dtype == (torch.bool if is_test else like.dtype) and value.shape == like.shape


def _filled(part: Part, parts: dict[fx.Node, Part]) -> Part:
    if isinstance(part, tuple):
        return part[0], *(_filled(one, parts) for one in part[1:])
    return parts.get(part, part) if isinstance(part, fx.Node) else part


def _size(part: Part, most: int) -> int:
    """Its leaves, counted no further than `most`: each value that is used twice doubles them."""
    size = 0
    for one in part[1:] if isinstance(part, tuple) else ():
        size += _size(one, most - size) if size < most else 0
    return size or 1


def _with_epilogue(convolution: Convolution, part: Part, like: Tensor) -> Convolution | None:
    """A residual and an activation go by their own arguments, so that the layer is the one a user would write."""
    tensors, keys = dict[str, Any](), dict[str, Any]()
    if (
        isinstance(part, tuple)
        and FUNCTIONS[part[0]].is_activation
        and not any(isinstance(one, fx.Node) for one in part[2:])
    ):
        keys["activation"], part = (part[0], *part[2:]) if part[2:] else part[0], part[1]
    if convolution.keys.get("epilogue") is not None:
        return convolution.adding({}, **keys) if part == epilogue.SUM else None
    if convolution.tensors.get("residual") is None and isinstance(part, tuple) and part[0] == "+":
        other = part[2] if part[1] == epilogue.SUM else part[1] if part[2] == epilogue.SUM else None
        if isinstance(other, fx.Node) and (value_of(other).shape, value_of(other).dtype) == (like.shape, like.dtype):
            tensors["residual"], part = other, epilogue.SUM
    if part != epilogue.SUM:
        names: dict[fx.Node | PerChannel, str] = {}
        keys |= {"epilogue": _text(part, names), "operands": list(names.values())}
        tensors |= {epilogue.argument(name): tensor for tensor, name in names.items()}
    return convolution.adding(tensors, **keys)


def _text(part: Part, names: dict[fx.Node | PerChannel, str], bare: bool = True) -> str:
    """Operands are named by their order, so that equal blocks give equal specs."""
    if isinstance(part, fx.Node | PerChannel):
        return names.setdefault(part, f"t{len(names)}")
    if not isinstance(part, tuple):
        return str(part) if bare or isinstance(part, str) or part >= 0 else f"({part})"
    function, *arguments = part
    if function.isidentifier():
        return f"{function}({', '.join(_text(one, names) for one in arguments)})"
    text = f" {function} ".join(_text(one, names, bare=False) for one in arguments)
    return text if bare else f"({text})"


def _differentiates_alike(fused: Convolution, covered: list[fx.Node]) -> bool:
    """The fused node may keep tensors for its backward pass that PyTorch did not. Nothing may change those later."""
    last = covered[-1]
    if not value_of(last).requires_grad:  # a comparison can end a gradient, and the fused node would not
        tests = (one for one in covered if value_of(one).dtype == torch.bool)
        return not any(value_of(side).requires_grad for test in tests for side in test.all_input_nodes)
    names = fused.keys.get("operands") or ()
    try:
        declared = epilogue_keys.read_operands("", dict.fromkeys(names, epilogue_keys.AXES))
        formula = epilogue_keys.read_formula("", fused.keys.get("epilogue"), declared)
        own = epilogue.Epilogue(activation=epilogue_keys.read_activation(fused.keys.get("activation")), formula=formula)
    except SpecError:
        return False
    operands = {one.name: fused.tensors[epilogue.argument(name)] for one, name in zip(own.operands, names, strict=True)}
    own = own.training(name for name, one in operands.items() if value_of(getattr(one, "node", one)).requires_grad)
    for tensor in (operands.get(name) for name in own.derivative.reads):
        if isinstance(tensor, fx.Node) and (
            _may_be_overwritten(tensor, covered) or not safety.stays_unchanged(tensor, last)
        ):
            return False
    part = operators.part_of(last)
    is_new = own.derivative.saved == own.expression and not (isinstance(part, tuple) and part[0] in _KEEP_RESULT)
    return not is_new or all(safety.only_reads(one, last) for one in last.users)


def _may_be_overwritten(tensor: fx.Node, covered: list[fx.Node]) -> bool:
    """PyTorch does not keep what it only adds. So even code outside the graph may change that, but for a parameter."""
    parts = [operators.part_of(user) for user in tensor.users if user in covered]
    while len(tensor.all_input_nodes) == 1 and tensor.target in safety.VIEWS:
        tensor = tensor.all_input_nodes[0]
    is_added = all(isinstance(part, tuple) and part[0] in ("+", "-") for part in parts)
    return is_added and not isinstance(value_of(tensor), torch.nn.Parameter)
