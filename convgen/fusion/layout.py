"""Keeps activations channels last from one convolution to the next, as Inductor does between PyTorch's own.

Tensor cores want that layout, so a layer that gets the other starts with a launch that repacks it. What leaves the
graph, or meets an operator that could tell the difference, gets its old strides back.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from convgen.codegen.planning.view import is_channels_last
from convgen.fusion import nodes, operators, safety
from convgen.fusion.batch_norm import batch_norm
from convgen.fusion.nodes import Convolution, name_of, value_of
from convgen.runtime.base import scopes, torch_internals
from convgen.runtime.gpu import device
from convgen.runtime.passes import routing
from convgen.runtime.pytorch import graph_node

_WIDE = 8  # input channels of a group: one load of a matrix product
# Besides the pointwise operators and the pools, these give the same values on any strides.
_INDIFFERENT = {
    *("batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm", "normalize", "linear", "softmax"),
    *("mean", "sum", "var", "std", "var_mean", "amax", "amin", "clamp", "clamp_min", "clamp_max"),
    *("cat", "concat", "stack", "interpolate", "pixel_shuffle", "pixel_unshuffle", "zeros_like"),
    *("getitem", "permute", "transpose", "movedim", "squeeze", "unsqueeze", "reshape", "flatten", "view", "detach"),
}


@dataclass
class _Plan:
    values: dict[fx.Node, Any] = field(default_factory=dict)  # of the nodes that lie otherwise than they did
    convolutions: dict[fx.Node, Convolution] = field(default_factory=dict)
    exits: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)  # such a node's users that need the old strides
    idle: list[fx.Node] = field(default_factory=list)  # copies that `norms` made to keep strides
    origins: dict[fx.Node, set[fx.Node]] = field(default_factory=dict)  # of each value: the nodes that moved first

    def value(self, node: fx.Node) -> Any:
        return self.values.get(node, value_of(node))


def choose(graph: fx.Graph) -> None:
    found = {node: one for node in graph.nodes if (one := nodes.read(node)) and _can_move(one)}
    if not found:
        return
    movers = {*found, *(node for node in graph.nodes if node.target is operators.laid_out)}
    every, wanted = _plan(graph, found, movers), movers - set(found)
    for node in reversed(graph.nodes):
        for user in node.users if node in every.values or node in found else ():
            is_product = user in found and found[user].tensors["x"] is node and _is_wide(found[user])
            if is_product or (user in wanted and user not in every.exits.get(node, ())):
                wanted.add(node)
    while unsafe := _unsafe(plan := _plan(graph, found, wanted)):
        wanted -= {origin for node in unsafe for origin in plan.origins[node]}
    _apply(plan)


def _can_move(convolution: Convolution) -> bool:
    """Under `auto`, cuDNN may win. With one spatial axis, PyTorch would then copy the tensor back."""
    backend, x = convolution.settings[0], value_of(convolution.tensors["x"])
    races = (backend == "auto" and device.kernels_can_race(x.device)) or scopes.for_a_gpu.is_raised()
    return convolution.has_channels_second and (backend == "triton" or (races and x.ndim > 3))


def _is_wide(convolution: Convolution) -> bool:
    weight, groups = value_of(convolution.tensors["weight"]), convolution.keys.get("groups", 1)
    is_grouped = convolution.op == "conv_transpose" and groups != 1
    return bool(weight.shape[0 if convolution.op == "conv_transpose" and not is_grouped else 1] >= _WIDE)


def _first(value: Any) -> Tensor:
    tensor: Tensor = value[0] if isinstance(value, tuple) else value
    return tensor


def _plan(graph: fx.Graph, convolutions: dict[fx.Node, Convolution], wanted: set[fx.Node]) -> _Plan:
    plan = _Plan()
    for node in nodes.under_their_autocast(graph):
        moved, old = [one for one in node.all_input_nodes if one in plan.values], value_of(node)
        if node in convolutions:
            was_last = is_channels_last(_first(old).shape, _first(old).stride())
            if moved or (node in wanted and not was_last):
                plan.convolutions[node] = convolutions[node].adding({}, channels_last=was_last or node in wanted)
            if node in wanted and not was_last:
                plan.values[node], plan.origins[node] = _turned(old), {node}
            continue
        if node.target is operators.laid_out:
            new = plan.value(node.all_input_nodes[0]) if node in wanted else old
            plan.idle += [node] * (not operators.lies_alike(new, old))
        elif not moved:
            continue
        elif (new := _followed(node, plan)) is None:
            for one in moved:
                plan.exits.setdefault(one, []).append(node)
            continue
        if isinstance(new, Tensor | tuple) and not operators.lies_alike(_first(new), _first(old)):
            inherited = {origin for one in moved for origin in plan.origins[one]}
            plan.values[node], plan.origins[node] = new, {node} if node.target is operators.laid_out else inherited
    return plan


def _turned(value: Any) -> Any:
    old = _first(value)
    with torch_internals.fake_mode_of(old), torch.no_grad():
        new = operators.laid_out(old, (0, *range(2, old.ndim), 1))
    return (new, *value[1:]) if isinstance(value, tuple) else new


def _followed(node: fx.Node, plan: _Plan) -> Any:
    """Its value on the new tensors, or None if their layout could change what it does."""
    name, old = name_of(node), value_of(node)
    if name in ("size", "numel"):
        return old
    is_ours = node.target in (graph_node.run, batch_norm, torch.linalg.vector_norm, *torch_internals.PADS)
    if not (is_ours or name in _INDIFFERENT or nodes.rerouted(node) or operators.part_of(node) is not None):
        return None
    if name == "group_norm" and old.is_cpu:  # there, its fake result does not have the real one's strides
        return None
    has_an_index = name == "getitem" and any(isinstance(value_of(one), Tensor) for one in node.all_input_nodes[1:])
    if (
        has_an_index
        or not routing.are_traced([_first(old)])
        or (name == "view" and value_of(node.all_input_nodes[0]).dtype != old.dtype)
    ):
        return None
    with torch_internals.fake_mode_of(_first(old)), torch.no_grad():
        # Where a view would fail, this copies, which is noticed below.
        new = (
            plan.value(node.all_input_nodes[0]).reshape(old.shape)
            if name == "view"
            else nodes.evaluated(node, plan.value)
        )
    inputs = node.all_input_nodes
    shares = [safety.share_memory(new, plan.value(one)) == safety.share_memory(old, value_of(one)) for one in inputs]
    return new if all(shares) else None


def _unsafe(plan: _Plan) -> list[fx.Node]:
    """A copy must go on holding what its source does, and tensors that shared memory cannot become two copies."""
    return [
        node
        for node in plan.exits
        if not (isinstance(value_of(node), Tensor) and safety.stays_unchanged(node, node))
        or any(other is not node and safety.share_memory(value_of(node), value_of(other)) for other in plan.exits)
    ]


def _apply(plan: _Plan) -> None:
    old = {node: value_of(node) for node in plan.exits}
    for node, value in plan.values.items():
        torch_internals.set_example_value(node, value)
    for node, convolution in plan.convolutions.items():
        nodes.rewrite(node, convolution.arguments)
    for node, users in plan.exits.items():
        copy = operators.as_before(node.next, node, old[node])  # a user may lie where no gradient is recorded
        for user in users:
            user.replace_input_with(node, copy)
    for node in plan.idle:
        node.replace_all_uses_with(node.all_input_nodes[0])
        nodes.erase([node])
