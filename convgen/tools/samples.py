"""Inputs for a spec: small shapes that still reach every border, and random tensors that lie as it says."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from convgen.codegen.errors import SpecError
from convgen.codegen.planning.view import View
from convgen.codegen.specs.epilogue import OPERANDS
from convgen.codegen.specs.sequences import TENSORS
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import SparseStep, Step, step_of
from convgen.runtime import entry
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors, allocate
from convgen.runtime.calls.call import Call
from convgen.runtime.package import BoundOp
from convgen.runtime.tuning.trial import random_operands
from convgen.tools import sparse_samples

_POSITIONS = 100  # per sample: more than the smaller tiles hold
_NEAR = 0.05
_KINKS = {"relu": (0,), "relu6": (0, 6), "leaky_relu": (0,), "elu": (0,), "hardswish": (-3, 3)}


def shrunken(spec: Spec, shape: tuple[int, ...] | None) -> Step:
    """The same window on an input that the interpreter runs in seconds. Without `shape`, one is made up."""
    if spec.sparse:
        return _shrunken_sparse(spec, shape)
    if spec.pool:
        return _shrunken_pool(spec, shape)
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
    for index, axis in enumerate(spec.window.axes):
        if spec.transposed:
            size = _wanted(spec) + max(sum(_pads(spec, index)), 0) // axis.stride
            whole = shape[index + 2] if shape else _input_size(spec, index) if spec.output_size else size
            size = min(size, whole)
            output_size += [spec.output_size[index] - (whole - size) * axis.stride] if spec.output_size else []
        else:
            size = _cells_for(spec, index, shape)
        cells.append(size)
    small = (min(shape[0], 2) if shape else 2, few_in, *cells)
    changes: dict[str, Any] = {"in_channels": few_in, "out_channels": few_out, "output_size": output_size or None}
    return step_of(replace(spec, groups=few_groups, shapes=[small], **changes), small)


def _shrunken_sparse(spec: Spec, shape: tuple[int, ...] | None) -> Step:
    dense = shrunken(replace(spec, op=spec.dense_op, sites="window", rows=None, shapes=(), weight_layout=None), shape)
    rows = -(-dense.shape[0] * math.prod(dense.shape[2:]) // 2)
    return SparseStep(
        replace(dense.spec, op=spec.op, sites=spec.sites, weight_layout=spec.weight_layout, rows=rows), dense.shape
    )


def _shrunken_pool(spec: Spec, shape: tuple[int, ...] | None) -> Step:
    channels = _fewer(shape[1] if shape else spec.in_channels or 8, 16)
    output_size = spec.output_size and [min(size, _wanted(spec)) for size in spec.output_size]
    if output_size:
        cells = [min(size, 2 * _wanted(spec) + 1) for size in (shape[2:] if shape else [_wanted(spec) + 1] * spec.dims)]
    else:
        cells = [_cells_for(spec, index, shape) for index in range(spec.dims)]
    small = (min(shape[0], 2) if shape else 2, channels, *cells)
    return Step(replace(spec, in_channels=channels, output_size=output_size, shapes=[small]), small)


def _wanted(spec: Spec) -> int:
    """Positions per axis."""
    return max(2, round(math.pow(_POSITIONS, 1 / spec.dims)))


def _pads(spec: Spec, index: int) -> list[int]:
    axis, given = spec.window.axes[index], spec.padding[index]
    pads = given if isinstance(given, tuple) else (axis.before, axis.after)
    return [axis.extent if pad is None else pad for pad in pads]


def _cells_for(spec: Spec, index: int, shape: tuple[int, ...] | None) -> int:
    """An input size that gives the wanted positions, and is no larger than the shape's."""
    axis, (before, after) = spec.window.axes[index], _pads(spec, index)
    size = max((_wanted(spec) - 1) * axis.stride + axis.extent - min(before, 0) - min(after, 0), before + 1, after + 1)
    size = -(-size // axis.upsample)
    # The remainder modulo the stride decides the padding of "same", and which cells no window reaches.
    return min(size + (shape[index + 2] - size) % axis.stride, shape[index + 2]) if shape else size


def _fewer(count: int, block: int) -> int:
    """At most three blocks, with the same remainder, so that vector widths and ragged tiles stay as they were."""
    return count if count <= 3 * block else 2 * block + count % block


def _input_size(spec: Spec, index: int) -> int:
    """The input size that the spec's `output_size` convolves back to."""
    direct = replace(spec, op="conv", output_size=None, output_padding=0, groups=1, in_channels=1, out_channels=1)
    return direct.output_shape((1, 1, *spec.output_size))[index + 2]


def within(step: Step, elements: int) -> Step:
    """With a smaller batch, or else shrunken, so that the input times the taps stays below `elements`."""
    if step.spec.sparse:  # the reference makes it dense
        return shrunken(step.spec, step.shape)
    per_sample = math.prod(step.geometry.y[2:]) * step.geometry.x[1] * step.spec.window.taps
    batch = min(step.shape[0], elements // per_sample)
    return replace(step, shape=(batch, *step.shape[1:])) if batch else shrunken(step.spec, step.shape)


def arguments(step: Step, place: torch.device, seed: int = 0) -> Tensors:
    """The op's tensors, by the names of its arguments."""
    problem = realised(step, place).problem("forward")
    operands = random_operands(call(step, place), problem, seed)
    x = operands.pop("y" if step.spec.transposed else "x")
    if step.spec.dense_op == "lp_pool":  # a power of a negative number need not exist
        x = (x.abs() + 0.5).to(TORCH_DTYPES[step.dtype])
    shapes = step.spec.operand_shapes(tuple(x.shape), problem.result.shape)
    for name, own in (*step.spec.arguments.items(), *step.spec.prologue_arguments.items()):
        if name != own.name:  # a pass has it broadcast
            tensor, shape = operands.pop(own.name), shapes[name]
            cells = tensor[: math.prod(shape)].view(shape) if own.per_channel else tensor[tuple(map(slice, shape))]
            operands[name] = cells.clone()
    return {"x": x} | {"indices" if name == "choices" else name: tensor for name, tensor in operands.items()}


def result_grad(step: Step, total: torch.Tensor) -> torch.Tensor:
    """A random gradient for the result, given its value before the activation."""
    grad = allocate(
        replace(realised(step, total.device).problem("forward").result, dtype=step.spec.out_dtype or step.dtype),
        total.device,
    )
    grad.normal_(generator=torch.Generator(total.device).manual_seed(1))
    # Within rounding of a kink, either one-sided derivative is right, so no gradient is sent there.
    for kink in _KINKS.get(step.spec.activation.name, ()) if step.spec.activation else ():
        grad.masked_fill_((total - kink).abs() < _NEAR, 0)
    return grad


def realised(step: Step, place: torch.device) -> Step:
    """With the true number of a sparse result's rows, in the place of an estimate."""
    if not isinstance(step, SparseStep):
        return step
    return replace(step, result_rows=call(step, place).geometry.result_shape[0])


def runnable(steps: Iterable[Step], place: torch.device) -> list[Step]:
    """Realised, and refused if there would be nothing to time."""
    found = [realised(step, place) for step in steps]
    for step in found:
        if isinstance(step, SparseStep) and not step.result_rows:
            raise SpecError(
                f"{step.spec.subject}: no window meets the {step.rows} sites drawn in {step.shape}. Use more rows."
            )
    return found


def bound(step: Step, place: torch.device, anew: bool = False) -> Callable[[Tensors], Any]:
    """The op, as a function of its `arguments`. A sparse one finds its table ready, unless it must build it `anew`."""
    return sparse_samples.bound(step, place, anew) if isinstance(step, SparseStep) else BoundOp(step.spec).on


def call(step: Step, place: torch.device) -> Call:
    """What the runtime makes of a call with such arguments."""
    if isinstance(step, SparseStep):
        return sparse_samples.call(step, place)
    problem = step.problem("forward")
    views = {{"choices": "indices"}.get(view.buffer, view.buffer): view for view in problem.views}
    views = {name: view for name, view in views.items() if name not in ("y", "extra")}
    views["x"] = replace(problem.source, dtype=step.dtype)
    for one in (*step.spec.arguments.values(), *step.spec.prologue_arguments.values()):
        del views[one.name]
    for name, shape in step.spec.operand_shapes(step.shape, problem.result.shape).items():
        views[name] = View.dense(name, shape, step.dtype_of(name))
    given = {name: (torch.Size(v.shape), v.strides, TORCH_DTYPES[v.dtype], place) for name, v in views.items()}
    return entry.make_call(step.spec, None, 1, given, step.spec.weight_layout == "channels_last" or None)


def options(spec: Spec) -> dict[str, Any]:
    """The spec as keyword arguments of its public function, or of the reference."""
    implied = {"op", "dims", "in_channels", "out_channels", "dtype", "dtypes", "layout", "shapes", "bias", "residual"}
    implied |= {"sites", "rows", "operands", *TENSORS}
    implied |= set() if spec.pool else {"kernel_size", "weight_layout", "prefix"}
    return {key: value for key, value in spec.table().items() if key not in implied}


def keywords(tensors: Tensors) -> dict[str, Any]:
    """`arguments` as the public function or the reference takes them."""
    own = {name.removeprefix(OPERANDS): one for name, one in tensors.items() if name.startswith(OPERANDS)}
    return {name: one for name, one in tensors.items() if not name.startswith(OPERANDS)} | (
        {"operands": own} if own else {}
    )


def is_steady(epilogue: Callable[[torch.Tensor], torch.Tensor], total: torch.Tensor) -> torch.Tensor:
    """Where no jump, kink or pole of the epilogue lies so near that rounding could cross it."""
    points = [(total.detach() + step).requires_grad_() for step in (-_NEAR, 0, _NEAR)]
    below, at, above = values = [epilogue(point) for point in points]
    slopes = torch.autograd.grad([value.sum() for value in values], points)
    bends = (slopes[0] - 2 * slopes[1] + slopes[2]).abs() / (1 + slopes[1].abs())
    jumps = (above - below - 2 * _NEAR * slopes[1]).abs() / (1 + at.abs())
    return (bends < 0.02) & (jumps < 0.005)


def result(returned: Any) -> torch.Tensor:
    """Without the indices or the moments that may come with it."""
    tensor: torch.Tensor = returned[0] if isinstance(returned, tuple) else returned
    return tensor
