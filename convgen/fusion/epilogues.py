"""Follows the pointwise operators after a convolution, and writes them as its epilogue."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import epilogue, epilogue_keys
from convgen.codegen.specs.functions import FUNCTIONS
from convgen.fusion import formulas, operators, safety
from convgen.fusion.nodes import Convolution, note, value_of
from convgen.fusion.operators import Part


def folds(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    """Longest first. Only the last node of each has users outside it, so no value that is needed goes unwritten."""
    if any(convolution.keys.get(key) is not None for key in ("activation", "out_dtype")):
        return
    parts = _follow(node)
    chain = list(parts)
    for end in range(len(chain), 1, -1):
        covered, last = chain[:end], chain[end - 1]
        if all(one.users and set(one.users) <= set(covered) for one in covered[:-1]):
            fused = _with_epilogue(convolution, parts[last], value_of(node))
            if fused and _differentiates_alike(fused, covered):
                yield fused, covered
            elif fused:
                note(covered[1:], safety.NEEDED_LATER)


def _follow(start: fx.Node) -> dict[fx.Node, Part]:
    """Each node that is computed from `start` alone and from other tensors, until one is not pointwise."""
    parts: dict[fx.Node, Part] = {start: epilogue.SUM}
    like, waiting, node = value_of(start), set(start.users), start
    while waiting and len(parts) < formulas.MOST_NODES:
        node = node.next
        if node not in waiting:
            continue
        waiting.remove(node)
        if not operators.is_computed_in(node, like):
            break
        part, value = operators.part_of(node), value_of(node)
        # Where it works in place, only the chain's own value may change, and nothing may read that again.
        changed = [one for one in (*parts, *node.all_input_nodes) if safety.share_memory(value, value_of(one))]
        if any(one not in parts or not waiting.isdisjoint(one.users) for one in changed):
            break
        parts[node] = formulas.filled(part, parts)
        waiting |= node.users.keys()
        if formulas.is_too_long(parts[node]):
            del parts[node]
            break
    return parts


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
    fused = convolution.adding(tensors, **keys)
    return fused if part == epilogue.SUM else formulas.adding(fused, "epilogue", part)


def _differentiates_alike(fused: Convolution, covered: list[fx.Node]) -> bool:
    """The fused node may keep tensors for its backward pass that PyTorch did not. Nothing may change those later."""
    last = covered[-1]
    if not value_of(last).requires_grad:
        return not formulas.ends_a_gradient(covered)
    try:
        declared = epilogue_keys.read_operands("", dict.fromkeys(fused.keys.get("operands") or (), epilogue_keys.AXES))
        _, formula = epilogue_keys.read_formulas(fused.keys.get("prologue"), fused.keys.get("epilogue"), declared)
        own = epilogue.Epilogue(activation=epilogue_keys.read_activation(fused.keys.get("activation")), formula=formula)
    except SpecError:
        return False
    named = epilogue_keys.given_names(formula, declared)
    operands = {one.name: fused.tensors[epilogue.argument(name)] for name, one in named.items()}
    own = own.training(name for name, one in operands.items() if value_of(getattr(one, "node", one)).requires_grad)
    read = (operands.get(name) for name in own.derivative.reads)
    if not all(safety.can_be_kept(tensor, covered) for tensor in read if isinstance(tensor, fx.Node)):
        return False
    part = operators.part_of(last)
    is_new = own.derivative.saved == own.expression and not (isinstance(part, tuple) and part[0] in safety.KEEP_RESULT)
    return not is_new or all(safety.only_reads(one, last) for one in last.users)
