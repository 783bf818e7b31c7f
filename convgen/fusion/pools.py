"""Folds an `F.pad` into the pool after it, whose padding may differ between the two ends of an axis."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, fx

from convgen import functional
from convgen.codegen.errors import SpecError
from convgen.codegen.specs import values
from convgen.fusion import nodes, operators, safety, windows
from convgen.fusion.nodes import value_of
from convgen.runtime.base import torch_internals
from convgen.runtime.passes import routing

# The value that each pool's own padding stands for.
_NEUTRAL = {"max_pool": -math.inf, "avg_pool": 0}


def fold_pad(node: fx.Node) -> None:
    name, listed, named = nodes.rerouted(node) or ("", (), {})
    name = name.removeprefix("torch.")
    if name[:-2] not in _NEUTRAL or not (isinstance(value_of(node), Tensor) and routing.are_traced([value_of(node)])):
        return
    keys: dict[str, Any] = dict(inspect.signature(getattr(functional, name)).bind(*listed, **named).arguments)
    pad, dims = keys.pop("input"), int(name[-2])
    given, own = windows.read_pad(pad, dims), values.repeated(keys.get("padding", 0), dims)
    own = list(own) if values.is_sequence(own) else [own] * dims
    if not given or len(pad.users) > 1 or not value_of(pad).is_floating_point():
        return
    if given["mode"] != "constant" or (given["value"] or 0) != _NEUTRAL[name[:-2]]:
        nodes.note([pad], "the pool's own padding has another value")
        return
    # Either would tell the pad's cells from the pool's own.
    is_alike = not keys.get("ceil_mode") and (keys.get("count_include_pad", True) or not any(own))
    if not (is_alike and all(type(cells) is int for cells in own) and safety.nothing_changes_between([pad, node])):
        return
    if value_of(node).requires_grad and not safety.stays_unchanged(given["input"], node):
        return
    keys["padding"] = [
        (before + cells, after + cells) for (before, after), cells in zip(given["pad"], own, strict=True)
    ]
    keys |= {"count_include_pad": True} if "avg" in name else {}
    try:
        with torch_internals.fake_mode_of(value_of(node)), torch.no_grad():
            got = getattr(functional, name)(value_of(given["input"]), **keys)
    except SpecError:
        return
    if operators.lies_alike(got, value_of(node)):  # the pad may have given the pool another layout
        nodes.reroute(node, name, (given["input"],), keys)
        nodes.erase([pad])
