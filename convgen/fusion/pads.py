"""Folds what copies a convolution's input only to add cells to it: an `F.pad`, or a join with earlier cells."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import padding, values
from convgen.fusion import safety
from convgen.fusion.nodes import Convolution, value_of
from convgen.runtime.base import torch_internals

_PARAMETERS = ("input", "pad", "mode", "value")
_MODES = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate", "circular": "circular"}


def padded(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    pad, keys = convolution.tensors["x"], convolution.keys
    if pad.target not in torch_internals.PADS or convolution.op != "conv" or convolution.number == -1:
        return
    given: dict[str, Any] = (
        {"mode": "constant", "value": None} | dict(zip(_PARAMETERS, pad.args, strict=False)) | dict(pad.kwargs)
    )
    dims, cells = value_of(convolution.tensors["weight"]).ndim - 2, given["pad"]
    if (
        convolution.tensors.get("prefix") is not None
        or given["value"] not in (None, 0)
        or not _only_feeds(pad, convolution)
    ):
        return
    if not isinstance(cells, list | tuple) or any(type(count) is not int or count < 0 for count in cells):
        return
    outer = [*zip(cells[::2], cells[1::2], strict=True), *[(0, 0)] * dims]
    if any(map(any, outer[dims:])):  # it pads the channels or the batch
        return
    if (inner := _padding(convolution, dims)) is None:
        return
    modes = keys.get("padding_mode", "zeros")
    pads, merged = [], []
    for first, second, mode in zip(
        outer[:dims][::-1], inner, [modes] * dims if isinstance(modes, str) else modes, strict=True
    ):
        second = (0, 0) if second == "valid" else second
        if (
            any(first)
            and second != (0, 0)
            and (isinstance(second, str) or (mode, given["mode"]) != ("zeros", "constant"))
        ):
            return
        pads.append((first[0] + int(second[0]), first[1] + int(second[1])) if any(first) else second)
        merged.append(_MODES[given["mode"]] if any(first) else mode)
    if not _keeps_input(convolution, node) or safety.stays_unchanged(given["input"], node):
        yield convolution.adding({"x": given["input"]}, padding=pads, padding_mode=merged), [pad, node]


def joined(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    """`cat([cache, x], 2)`, as in a causal layer that runs in chunks. The cache becomes its prefix."""
    join, tensors = convolution.tensors["x"], convolution.tensors
    if join.target not in (torch.cat, torch.concat) or convolution.op != "conv" or convolution.number == -1:
        return
    given: dict[str, Any] = {"dim": 0} | dict(zip(("tensors", "dim"), join.args, strict=False)) | dict(join.kwargs)
    ndim, parts = value_of(tensors["weight"]).ndim, given["tensors"]
    if tensors.get("prefix") is not None or not _only_feeds(join, convolution):
        return
    if len(given) > 2 or given["dim"] not in (2, 2 - ndim) or not isinstance(parts, list | tuple) or len(parts) != 2:
        return
    if _keeps_input(convolution, node):  # a stream overwrites its cache, and may do so outside the graph
        return
    cache, pads = value_of(parts[0]), _padding(convolution, ndim - 2)
    first: Any = pads and ((0, 0) if pads[0] == "valid" else pads[0])
    if pads and isinstance(first, tuple) and first[0] >= 0 and cache.ndim == ndim and type(cache.shape[2]) is int:
        wider = [(first[0] + cache.shape[2], first[1]), *pads[1:]]
        yield convolution.adding({"prefix": parts[0], "x": parts[1]}, padding=wider), [join, node]


def _keeps_input(convolution: Convolution, node: fx.Node) -> bool:
    """For the weight's gradient. It would then keep the tensor itself, where PyTorch kept a copy."""
    return bool(value_of(node).requires_grad and value_of(convolution.tensors["weight"]).requires_grad)


def _only_feeds(node: fx.Node, convolution: Convolution) -> bool:
    """Whether it is that one's input, and nothing else."""
    return len(node.users) == 1 and list(convolution.tensors.values()).count(node) == 1


def _padding(convolution: Convolution, dims: int) -> tuple[padding.Padding, ...] | None:
    try:
        return padding.read(values.repeated(convolution.keys.get("padding", 0), dims), dims)
    except SpecError:
        return None
