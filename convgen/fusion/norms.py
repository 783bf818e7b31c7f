"""Finds the norms and means that are worth taking apart, and puts their parts in their place."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from convgen.codegen.errors import SpecError
from convgen.fusion import nodes, norm_parts, operators, prologues, safety
from convgen.fusion.nodes import name_of, value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing

_MOVES = ("permute", "transpose", "movedim")


@dataclass(frozen=True)
class _Norm:
    """A node that is computed from `x` and its moments."""

    x: fx.Node
    moments: str
    # Of x, its mean and its variance, the number of spatial axes, and then the `arguments`.
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


def from_moments(node: fx.Node) -> None:
    """The norms and means that read a convolution's result get their statistics from its kernel."""
    convolution, y = nodes.read(node), value_of(node)
    found = {user: norm for user in node.users if (norm := _read(user)) and norm.x is node}
    for user, norm in list(found.items()):
        # Its gradient through the moments would take more passes than PyTorch's own, unless a prologue does it.
        if value_of(user).requires_grad and norm.function is not norm_parts.mean_of and not _feeds_a_convolution(user):
            if norm.function is norm_parts.batch_norm and type(norm.arguments[-1]) is float:
                found[user] = replace(norm, function=partial(norm_parts.batch_norm, finish=norm_parts.batch_norm_whole))
            else:
                del found[user]
    if not (found and convolution and convolution.has_channels_second and convolution.keys.get("moments") is None):
        return
    # The backward pass keeps the result, as that of a norm does.
    is_kept = any(norm.function is not norm_parts.mean_of for norm in found.values())
    if not (safety.stays_unchanged(node, node) if is_kept or not y.requires_grad else safety.can_be_kept(node, [node])):
        nodes.note(found, "the program changes the convolution's result in place")
        return
    fused = convolution.adding({}, moments=next(iter(found.values())).moments)
    try:
        with torch.set_grad_enabled(y.requires_grad):
            got, *moments = fused.evaluated()
    except SpecError:
        return
    if got.dtype != y.dtype:  # autocast was on only inside the graph
        return
    new = nodes.put(fused, (y, *moments), [node])
    result = next(iter(new.users))
    mean, variance = (nodes.written(result, lambda one, index=index: one[index], new) for index in (1, 2))
    for user, norm in found.items():
        if norm.moments == fused.keys["moments"]:
            _replace(user, norm.function, result, mean, variance, y.ndim - 2, *norm.arguments)


def for_a_prologue(node: fx.Node) -> None:
    """Any other norm before a convolution keeps one pass, which only reads."""
    if not (_is_a_tensor(node) and _feeds_a_convolution(node)):
        return
    norm, dims = _read(node), value_of(node).ndim - 2
    if norm and norm.function is not norm_parts.mean_of and prologues.is_written(norm.x, [node]):
        _replace(
            node,
            partial(norm_parts.by_reduction, norm.function, norm.moments, _wide(norm.x)),
            norm.x,
            dims,
            *norm.arguments,
        )
    elif found := _over_channels(node):
        covered, x, arguments = found
        if prologues.is_written(x, covered) and safety.nothing_changes_between(covered):
            _replace(node, *arguments[:1], x, _wide(x), dims, *arguments[1:])
            nodes.erase(covered[:-1])


def _replace(node: fx.Node, function: Callable[..., Any], *arguments: Any) -> None:
    like = value_of(node)
    new = nodes.written(node, lambda *given: function(*given).to(like.dtype), *arguments)
    node.replace_all_uses_with(operators.as_before(node, new, like))
    nodes.erase([node])


def _is_a_tensor(node: fx.Node) -> bool:
    value = value_of(node)
    return isinstance(value, Tensor) and routing.are_traced([value]) and value.is_floating_point()


def _wide(x: fx.Node) -> torch.dtype:
    return torch.float64 if value_of(x).dtype == torch.float64 else torch.float32


def _feeds_a_convolution(node: fx.Node) -> bool:
    """And nothing else but reductions, through what a prologue and a window can take in."""
    while len(users := [one for one in node.users if not operators.is_only_reduced(one)]) == 1:
        (user,) = users
        if convolution := nodes.read(user):
            return convolution.tensors["x"] is node
        if operators.part_of(user) is None and user.target not in (F.interpolate, *torch_internals.PADS):
            break
        node = user
    return False


def _bound(node: fx.Node) -> dict[str, Any]:
    function: Any = F.rms_norm if node.target is torch.rms_norm else node.target  # they have the same parameters
    given = inspect.signature(function).bind(*node.args, **node.kwargs)
    given.apply_defaults()
    return dict(given.arguments)


def _read(node: fx.Node) -> _Norm | None:
    x = node.all_input_nodes[0] if node.all_input_nodes else node
    if not (_is_a_tensor(node) and _is_a_tensor(x)) or (ndim := value_of(x).ndim) < 3:
        return None
    if node.target in (F.batch_norm, F.group_norm, F.instance_norm) and (given := _bound(node))["input"] is x:
        affine = (given["weight"], given["bias"], operators.setting(given["eps"]))
        if node.target is F.group_norm:
            return _Norm(x, "instance", norm_parts.group_norm, (given["num_groups"], *affine))
        running = (given["running_mean"], given["running_var"])
        if node.target is F.instance_norm:
            is_plain = given["use_input_stats"] is True and running == (None, None)
            return _Norm(x, "instance", norm_parts.normalised, affine) if is_plain else None
        # PyTorch keeps the running statistics for its backward pass, and hides its own update of them from autograd.
        earlier = (user for one in filter(None, running) for user in one.users if user < node)
        if given["training"] is True and all(name_of(user) in ("to", "copy_") for user in earlier):
            return _Norm(x, "batch", norm_parts.batch_norm, (*running, given["momentum"], *affine))
    if name_of(node) == "mean" and node.args[:1] == (x,):
        given = {"keepdim": False} | dict(zip(("dim", "keepdim"), node.args[1:], strict=False)) | dict(node.kwargs)
        axes = given.get("dim") if isinstance(given.get("dim"), list | tuple) else [given.get("dim")]
        if all(type(axis) is int for axis in axes or ()) and sorted(a % ndim for a in axes or ()) == [*range(2, ndim)]:
            return _Norm(x, "instance", norm_parts.mean_of, (given["keepdim"],)) if len(given) == 2 else None
    name = (nodes.rerouted(node) or ("",))[0]
    is_global = value_of(node).ndim == ndim and all(
        type(size) is int and size == 1 for size in value_of(node).shape[2:]
    )
    return (
        _Norm(x, "instance", norm_parts.mean_of, (True,))
        if name == f"adaptive_avg_pool{ndim - 2}d" and is_global
        else None
    )


def _over_channels(node: fx.Node) -> tuple[list[fx.Node], fx.Node, tuple[Any, ...]] | None:
    """The nodes of a norm over axis 1 that ends in `node`, its input, and the function and arguments that it is."""
    if node.target is F.normalize and (given := _bound(node))["p"] == 2 and given["out"] is None:
        is_over_channels = value_of(node).ndim > 2 and given["dim"] in (1, 1 - value_of(node).ndim)
        return ([node], given["input"], (norm_parts.unit_length, given["eps"])) if is_over_channels else None
    if name_of(node) not in _MOVES:
        return None
    norm = node.all_input_nodes[0]
    if norm.target not in (F.layer_norm, F.rms_norm, torch.rms_norm) or len(norm.users) > 1:
        return None
    moved = (given := _bound(norm))["input"]
    if name_of(moved) not in _MOVES or len(moved.users) > 1 or not _is_one_axis(given["normalized_shape"]):
        return None
    if len(moved.all_input_nodes) > 1 or len(node.all_input_nodes) > 1:
        return None
    # Each axis has a size of its own, so the shapes tell where it goes.
    probe = torch.empty(tuple(range(2, value_of(node).ndim + 2)), device="meta")
    there = nodes.evaluated(moved, lambda _: probe)
    if there.shape[-1] != probe.shape[1] or nodes.evaluated(node, lambda _: there).shape != probe.shape:
        return None
    eps = given["eps"]
    if eps is None:  # PyTorch's versions differ on the default for 16 bits
        if value_of(moved).itemsize == 2:
            return None
        eps = torch.finfo(value_of(moved).dtype).eps
    arguments = (norm_parts.layer_norm, given["weight"], given.get("bias"), eps, norm.target is F.layer_norm)
    return [moved, norm, node], moved.all_input_nodes[0], arguments


def _is_one_axis(shape: Any) -> bool:
    return len(value_of(shape) if isinstance(shape, fx.Node) else shape) == 1
