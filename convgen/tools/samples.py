"""Inputs for a spec: small shapes that still reach every border, and random tensors that lie as it says."""

import math
from dataclasses import replace
from typing import Any

import torch

from convgen.codegen.spec import Spec
from convgen.codegen.step import Step
from convgen.runtime.call import Call
from convgen.runtime.tensors import TORCH_DTYPES, Tensors, allocate
from convgen.runtime.trial import random_operands

_POSITIONS = 100  # per sample: more than the smaller tiles hold
_KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "elu": (0,), "hardswish": (-3, 3)}


def shrunken(spec: Spec, shape: tuple[int, ...] | None) -> Step:
    """The same window on an input that the interpreter runs in seconds. Without `shape`, one is made up."""
    groups = (
        spec.groups
        if isinstance(spec.groups, int)
        else spec.in_channels or (shape[1] if shape else spec.out_channels or 8)
    )
    in_channels = shape[1] if shape else spec.in_channels or groups * (1 if spec.groups == "depthwise" else 8)
    out_channels = spec.out_channels or in_channels
    few_groups = _fewer(groups, 16)
    few_in, few_out = (_fewer(count // groups, 64) * few_groups for count in (in_channels, out_channels))

    cells, output_size = [], []
    wanted = max(2, round(_POSITIONS ** (1 / spec.dims)))
    for index, axis in enumerate(spec.window.axes):
        before, after = (axis.extent if pad is None else pad for pad in (axis.before, axis.after))
        if spec.transposed:
            size = wanted + max(before + after, 0) // axis.stride
            whole = shape[index + 2] if shape else _input_size(spec, index) if spec.output_size else size
            size = min(size, whole)
            output_size += [spec.output_size[index] - (whole - size) * axis.stride] if spec.output_size else []
        else:
            size = max((wanted - 1) * axis.stride + axis.extent - min(before, 0) - min(after, 0), before + 1, after + 1)
            # The remainder modulo the stride decides the padding of "same", and which cells no window reaches.
            size = min(size + (shape[index + 2] - size) % axis.stride, shape[index + 2]) if shape else size
        cells.append(size)
    small = (min(shape[0], 2) if shape else 2, few_in, *cells)
    changes: dict[str, Any] = {"in_channels": few_in, "out_channels": few_out, "output_size": output_size or None}
    return Step(replace(spec, groups=few_groups, shapes=[small], **changes), small)


def _fewer(count: int, block: int) -> int:
    """At most three blocks, with the same remainder, so that vector widths and ragged tiles stay as they were."""
    return count if count <= 3 * block else 2 * block + count % block


def _input_size(spec: Spec, index: int) -> int:
    """The input size that the spec's `output_size` convolves back to."""
    direct = replace(spec, op="conv", output_size=None, output_padding=0, groups=1, in_channels=1, out_channels=1)
    return direct.output_shape((1, 1, *spec.output_size))[index + 2]


def within(step: Step, elements: int) -> Step:
    """With a smaller batch, or else shrunken, so that the input times the taps stays below `elements`."""
    per_sample = math.prod(step.geometry.y[2:]) * step.geometry.x[1] * step.spec.window.taps
    batch = min(step.shape[0], elements // per_sample)
    return replace(step, shape=(batch, *step.shape[1:])) if batch else shrunken(step.spec, step.shape)


def arguments(step: Step, place: torch.device, seed: int = 0) -> Tensors:
    """x, weight and any declared bias and residual, by the names of the op's arguments."""
    operands = random_operands(step.problem("forward"), place, seed)
    return {"x": operands.pop("y" if step.spec.transposed else "x"), **operands}


def result_grad(step: Step, total: torch.Tensor) -> torch.Tensor:
    """A random gradient for the result, given its value before the activation."""
    grad = allocate(step.problem("forward").result, total.device)
    grad.normal_(generator=torch.Generator(total.device).manual_seed(1))
    # Within rounding of a kink, either one-sided derivative is right, so no gradient is sent there.
    for kink in _KINKS.get(step.spec.activation.name, ()) if step.spec.activation else ():
        grad.masked_fill_((total - kink).abs() < 0.05, 0)
    return grad


def call(step: Step, place: torch.device) -> Call:
    """What the runtime makes of a call with such arguments."""
    problem = step.problem("forward")
    views = {"x": problem.source, "weight": problem.weight, "bias": problem.bias, "residual": problem.residual}
    given = {name: (torch.Size(v.shape), v.strides, TORCH_DTYPES[v.dtype], place) for name, v in views.items() if v}
    return Call(step.spec, None, 1, given)


def options(spec: Spec) -> dict[str, Any]:
    """The spec as keyword arguments of `convgen.conv`, `convgen.conv_transpose` or the reference."""
    keys = (
        "stride",
        "padding",
        "dilation",
        "groups",
        "padding_mode",
        "output_padding",
        "output_size",
        "flip",
        "activation",
    )
    return {key: value for key, value in spec.table().items() if key in keys}
