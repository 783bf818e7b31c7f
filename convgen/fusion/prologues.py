"""Follows the pointwise operators before a convolution, and writes them as its prologue."""

from collections.abc import Iterator

from torch import Tensor, fx

from convgen.fusion import formulas, operators, safety
from convgen.fusion.nodes import Convolution, note, value_of
from convgen.fusion.operators import Part
from convgen.runtime.pytorch import graph_node


def folds(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    x, dtype = convolution.tensors["x"], value_of(node).dtype
    if convolution.keys.get("prologue") is not None or list(convolution.tensors.values()).count(x) > 1:
        return
    # Under autocast, x may be wider than the tensors of the kernel.
    chain = _follow(x, node, value_of(x).to(dtype) if convolution.keys.get("out_dtype") is None else value_of(x))
    leaves = list(dict.fromkeys(one for link in chain for one in link.all_input_nodes if one not in chain))
    leaves = [one for one in leaves if isinstance(value_of(one), Tensor)]
    whole = [one for one in leaves if value_of(one).shape == value_of(x).shape]
    source = next((one for one in whole if value_of(one).dtype == dtype), None)
    if source is None or any(_changes(link, leaf) for link in chain for leaf in leaves):
        return
    if not all(is_written(one, chain) for one in whole):
        note(chain, "the compiler joins it to the operator before it, whose result a prologue would need in memory")
        return
    parts: dict[fx.Node, Part] = {source: "x"}
    for link in chain:
        parts[link] = formulas.filled(operators.part_of(link), parts)
    covered = [*chain, node]
    if formulas.is_too_long(parts[x]) or formulas.ends_a_gradient(covered):
        return
    if value_of(node).requires_grad and not all(safety.can_be_kept(leaf, covered) for leaf in leaves):
        note(chain, safety.NEEDED_LATER)
        return
    fused = convolution.adding({"x": source})
    yield fused if parts[x] == "x" else formulas.adding(fused, "prologue", parts[x]), covered


def is_written(node: fx.Node, chain: list[fx.Node]) -> bool:
    """Whether it is in memory even where a compiler fuses all that it can."""
    if node.op in ("placeholder", "get_attr") or node.target is graph_node.run or set(node.users) - set(chain):
        return True
    return node.target in safety.VIEWS and is_written(node.all_input_nodes[0], [node])


def _follow(x: fx.Node, reader: fx.Node, like: Tensor) -> list[fx.Node]:
    """The pointwise nodes that need not be written if `reader` computes them, in the graph's order.

    One that a reduction reads too is then computed twice.
    """
    chain, waiting = list[fx.Node](), {x}
    while waiting and len(chain) < formulas.MOST_NODES:
        waiting.remove(node := max(waiting))
        others = (one for one in node.users if one is not reader and one not in chain)
        # What works in place, or gives its input back, must be that input's only user.
        is_shared = len(node.users) > 1 and any(
            safety.share_memory(value_of(one), value_of(node)) for one in node.users
        )
        is_also_an_operand = node is not x and reader in node.users
        is_free = not (is_shared or is_also_an_operand) and all(map(operators.is_only_reduced, others))
        if is_free and operators.is_computed_in(node, like):
            chain.append(node)
            waiting.update(node.all_input_nodes)
    return chain[::-1]


def _changes(link: fx.Node, leaf: fx.Node) -> bool:
    return isinstance(operators.part_of(link), tuple) and safety.share_memory(value_of(link), value_of(leaf))
