"""Folds an `F.pad` into the convolution after it."""

from collections.abc import Iterator
from typing import Any

from torch import fx

from convgen.codegen.errors import SpecError
from convgen.codegen.specs import padding
from convgen.fusion.nodes import Convolution, value_of
from convgen.runtime.base import torch_internals

_PARAMETERS = ("input", "pad", "mode", "value")
_MODES = {"constant": "zeros", "reflect": "reflect", "replicate": "replicate", "circular": "circular"}


def folds(convolution: Convolution, node: fx.Node) -> Iterator[tuple[Convolution, list[fx.Node]]]:
    pad, keys = convolution.tensors["x"], convolution.keys
    if pad.target not in torch_internals.PADS or convolution.op != "conv" or convolution.number == -1:
        return
    given: dict[str, Any] = (
        {"mode": "constant", "value": None} | dict(zip(_PARAMETERS, pad.args, strict=False)) | dict(pad.kwargs)
    )
    dims, cells = value_of(convolution.tensors["weight"]).ndim - 2, given["pad"]
    if convolution.tensors.get("prefix") is not None or given["value"] not in (None, 0) or len(pad.users) > 1:
        return
    if not isinstance(cells, list | tuple) or any(type(count) is not int or count < 0 for count in cells):
        return
    outer = [*zip(cells[::2], cells[1::2], strict=True), *[(0, 0)] * dims]
    if any(map(any, outer[dims:])):  # it pads the channels or the batch
        return
    try:
        own = keys.get("padding", 0)
        inner = padding.read(list(own) * dims if isinstance(own, list | tuple) and len(own) == 1 else own, dims)
    except SpecError:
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
    yield convolution.adding({"x": given["input"]}, padding=pads, padding_mode=merged), [pad, node]
