"""The arguments that most kernels share."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from convgen.codegen.emit.walk import axis_names
from convgen.codegen.planning.plan import Argument, Type
from convgen.codegen.planning.problem import ConvProblem, Problem, Task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import schedule
from convgen.codegen.specs import pointwise
from convgen.codegen.specs.epilogue import SUM
from convgen.codegen.specs.window import Axis

Arguments = dict[str, Argument]
Schedule = schedule.Schedule  # the manual of 0.1.0 has it here

# Positions run past a tensor's end by up to a tile before they are masked, and must not wrap on the way.
INDEX_LIMIT = 2**31 - 2**21
_INSTRUCTIONS = {"+": 0.5, "-": 0.5, "*": 1, "relu": 2, "relu6": 3, "leaky_relu": 3, "where": 1, "hardswish": 5}


def input_context(task: Task) -> dict[str, Any]:
    """What happens to x on its way in. Only what applies is there, so that it changes no other kernel's name."""
    context = {
        "prefix": task.prefix,
        "prologue": task.prologue,
        "upsample": task.window.upsamples and task.window.factors,
    }
    return {name: value for name, value in context.items() if value}


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(count: int) -> int:
    """The least one that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()


def per_axis(form: str, numbers: Iterable[int]) -> Arguments:
    """`per_axis("x_size_{}", (4, 5))` is x_size_h = 4 and x_size_w = 5."""
    listed = list(numbers)
    names = axis_names(len(listed))
    return dict(zip(map(form.format, names.upper() if form.isupper() else names), listed, strict=True))


def strided(name: str, view: View, in_units: bool = True) -> Arguments:
    """A tensor's pointer, sizes and strides. Strides but the channel's count in units that prove their alignment."""
    unit = view.unit(1) if view.channels_last and in_units else 1
    return {
        f"{name}_ptr": view,
        f"{name.upper()}_UNIT": unit,
        f"{name.upper()}_RUN": view.vector(-1),
        f"{name}_stride_n": view.strides[0] // unit,
        f"{name}_stride_c": view.strides[1],
        **per_axis(name + "_stride_{}", (stride // unit for stride in view.strides[2:])),
        **per_axis(name + "_size_{}", view.shape[2:]),
    }


def index_type(*reaches: int | View | None) -> Type:
    """32 bits, unless a view or a count reaches further."""
    numbers = tuple(reach.cells if isinstance(reach, View) else reach or 0 for reach in reaches)
    return Type("int32" if max(numbers) < INDEX_LIMIT else "int64", numbers)


def reaches(problem: Problem, overhang: int) -> list[int]:
    """The largest numbers that walking the window meets, if positions pass an axis's end by `overhang`."""
    axes = list(zip(problem.window.axes, problem.window.upsampled(problem.x.shape)[1][2:], problem.pads, strict=True))
    cells = [size + abs(pad[0]) + abs(pad[1]) + a.extent + a.stride * a.dilation * overhang for a, size, pad in axes]
    # Reflection doubles a size, and finding a phase's first tap multiplies two numbers below the stride.
    mirrored = [2 * size for axis, size, _ in axes if axis.mode == "reflect"]
    return cells + mirrored + [axis.stride**2 for axis, _, _ in axes if problem.transposed and axis.dilation > 1]


def window_arguments(problem: Problem, *counts: int | View, overhang: int = 1) -> Arguments:
    """What every kernel that walks the window takes. `counts` are whatever else it must be able to index."""
    # A pointer may first step into the padding and only then back, so offsets must hold the padded tensor.
    source = problem.source
    margins = (2 * (abs(pad[0]) + axis.extent) for axis, pad in zip(problem.window.axes, problem.pads, strict=True))
    padded = source.cells + sum(margin * stride for margin, stride in zip(margins, source.strides[2:], strict=True))
    prefix = problem.prefix if isinstance(problem, ConvProblem) else None
    lead = prefix.shape[2] if prefix else 0
    cells = (reach + 2 * lead for reach in reaches(problem, overhang))
    index = index_type(*problem.views, *counts, padded + lead * source.strides[2], *cells)
    return {
        "GROUPS": problem.groups if isinstance(problem, ConvProblem) else None,
        "INDEX": index,
        "UNSIGNED": Type("u" + index.name),
        "SUM": Type("int32" if problem.epilogue.out_dtype == "int32" else problem.sum_dtype),
        "PRODUCTS": Type("int32" if problem.dtype == "int8" else problem.sum_dtype),
        "PRECISION": "tf32" if problem.tf32 else "ieee",
        "batch": problem.x.shape[0],
        **per_axis("pad_{}", (before for before, _ in problem.pads)),
    }


def input_arguments(problem: ConvProblem, target: Target) -> Arguments:
    """For what `input_context` names."""
    prefix: Arguments = {**strided("prefix", problem.prefix), "TWO_LOADS": target.amd} if problem.prefix else {}
    return prefix | operand_arguments({view.buffer: view for view in problem.prologue_operands})


def prologue_instructions(problem: ConvProblem) -> float:
    """For each cell that a kernel loads: to widen it, to compute, to mask and to narrow."""
    if problem.prologue is None:
        return 0
    parts = (one for one in pointwise.terms(problem.prologue.expression) if isinstance(one, pointwise.Pointwise))
    own = sum(_INSTRUCTIONS.get(one.function, 8) for one in parts if SUM in pointwise.names(one))
    return 3 + own + len(problem.prologue.operands) / 2


def prologue_wait(problem: ConvProblem) -> float:
    """As an issue load. A product does not overlap the next step's prologue, but for that of another program."""
    return 0.5 if problem.prologue else 0


def prologue_tiles(problem: ConvProblem) -> int:
    """How many of its operands a matrix product loads as whole tiles, and not as one row or column."""
    if problem.prologue is None:
        return 0
    vectors = {"channel"}
    if problem.pass_name != "grad_weight":
        vectors |= {"sample", "position"} if all(axis == Axis() for axis in problem.window.axes) else {"sample"}
    return sum(one.per not in vectors for one in problem.prologue.operands)


def result_arguments(problem: ConvProblem) -> Arguments:
    """The two ends of a forward or input-gradient kernel, which call them x and y, and its epilogue."""
    result = problem.result
    return {
        **strided("x", problem.source),
        **strided("y", result),
        **epilogue_arguments(problem),
        **per_axis("phases_{}", phases(problem)),
        "Y_CHANNELS_FIRST": not result.channels_last,
        "IN": problem.source.shape[1] // problem.groups,
        "OUT": result.shape[1] // problem.groups,
    }


def operand_arguments(operands: Mapping[str, View]) -> Arguments:
    arguments: Arguments = {}
    for name, view in operands.items():
        per_channel: Arguments = {f"{name}_ptr": view, f"{name.upper()}_STRIDE": view.strides[0]}
        arguments |= strided(name, view) if len(view.shape) > 2 else per_channel  # sparse rows lie as the result's do
    return arguments


def epilogue_arguments(problem: ConvProblem) -> Arguments:
    return {**operand_arguments(problem.named_operands), "preactivation_ptr": problem.extra}


def weight_arguments(problem: ConvProblem) -> Arguments:
    """The weight, with IN and OUT as the channels that the kernel reads and writes."""
    weight = problem.weight
    return {
        "weight_ptr": weight,
        "W_STRIDE_IN": weight.strides[0 if problem.transposed else 1],
        "W_STRIDE_OUT": weight.strides[1 if problem.transposed else 0],
        **per_axis("W_STRIDE_{}", weight.strides[2:]),
    }


def written(problem: Problem) -> tuple[View, ...]:
    return (problem.result, problem.extra) if problem.extra else (problem.result,)


def traffic(problem: Problem) -> int:
    return sum(view.nbytes for view in problem.views)


def operand_bytes(problem: ConvProblem) -> int:
    """What the epilogue's loads ask for: an operand that varies in space is read for every cell of the result."""
    cells = math.prod(problem.result.shape)
    operands = zip(problem.epilogue.operands, problem.operands, strict=True)
    return sum(cells * view.itemsize for one, view in operands if not one.is_summed)


def epilogue_instructions(problem: ConvProblem) -> float:
    """For each cell of the result, without its store."""
    terms = pointwise.terms(problem.epilogue.expression)
    own = sum(_INSTRUCTIONS.get(one.function, 8) for one in terms if isinstance(one, pointwise.Pointwise))
    return own + 2 * len(problem.like_result) + 3 * problem.epilogue.planes


def phases(problem: Problem) -> tuple[int, ...]:
    """Per axis, the remainders modulo the stride that the result's positions have."""
    axes = zip(problem.window.axes, problem.result.shape[2:], strict=True)
    return tuple(min(axis.stride, size) if problem.transposed else 1 for axis, size in axes)


def positions_per_phase(problem: Problem) -> tuple[int, ...]:
    axes = zip(problem.window.axes, problem.result.shape[2:], strict=True)
    return tuple(cdiv(size, axis.stride) if problem.transposed else size for axis, size in axes)
