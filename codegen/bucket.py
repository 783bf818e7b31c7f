"""Problems that differ only a little in their sizes share one tuned choice, so that variable-length input settles."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from convgen.codegen.planning.problem import ConvProblem, PoolProblem, Problem
from convgen.codegen.planning.sequence import SequenceProblem
from convgen.codegen.planning.sparse import FEW_ROWS, SparseProblem
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import power_of_two

_WIDE_LOAD = 8  # bytes


def size_class(size: int, small: tuple[int, ...] = (16, 64)) -> int:
    """The largest size that shares a bucket with `size`: a power of two, with fewer of them among small sizes."""
    return next((limit for limit in small if size <= limit), power_of_two(size))


def bucket(problem: Problem) -> dict[str, Any]:
    """All of the problem, but for the exact batch and spatial sizes."""
    if isinstance(problem, SparseProblem):
        return _sparse_bucket(problem)
    if isinstance(problem, SequenceProblem):
        return _sequence_bucket(problem)
    activations = [view for view in problem.views if len(view.shape) > 1 and view.buffer != "weight"]
    largest = max(activations, key=lambda view: sum(size > 1 for size in view.shape[2:]))
    # With one position, a tensor's strides do not tell its layout.
    layouts = [(view, _layout(view if max(view.shape[2:]) > 1 else largest)) for view in activations]
    whole_rows = all(view.vector(-1) * view.itemsize >= _WIDE_LOAD for view, layout in layouts if layout == "rows")
    tensors = [(view.buffer, view.shape[1], view.dtype, view.aligned, layout) for view, layout in layouts]
    # Under a stride y is the smaller, so its classes are the wider for either direction's input.
    counted = (
        problem.x
        if isinstance(problem, PoolProblem) and (problem.pool.adaptive or problem.pool.kind == "unpool")
        else problem.y
    )
    sizes = (size_class(counted.shape[0], (1, 4, 16, 64)), *map(size_class, counted.shape[2:]))
    if isinstance(problem, PoolProblem):
        outputs = [size_class(size, (1, 16, 64)) for size in problem.y.shape[2:]]
        own: dict[str, Any] = {"pool": problem.pool, "outputs": problem.pool.adaptive and outputs}
    else:
        assert isinstance(problem, ConvProblem)
        # A formula's operands of one axis are left out. They cost next to nothing, and a spec does not give their type.
        own = {"groups": problem.groups, "weight": problem.weight, "bias": problem.named_operands.get("bias")}
        own |= {"prologue": problem.prologue, "of": problem.prologue_of} if problem.prologue else {}
    return (
        _how(problem) | own | {"window": problem.window, "sizes": sizes, "tensors": tensors, "whole_rows": whole_rows}
    )


def plain(value: Any) -> Any:
    """As JSON holds it. A field at its default is left out, so that a new field changes no earlier bucket."""
    if is_dataclass(value):
        given = ((one, getattr(value, one.name)) for one in fields(value) if one.compare)
        return {one.name: plain(part) for one, part in given if part != one.default}
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, tuple | list) else value


def _how(problem: Problem) -> dict[str, Any]:
    return {"pass": problem.pass_name, "epilogue": problem.epilogue, "tf32": problem.tf32}


def _sparse_bucket(problem: SparseProblem) -> dict[str, Any]:
    """Where the sites lie is left out, and with it the padding and the dilation."""
    window = [(axis.size, axis.stride) for axis in problem.window.axes]
    # Under autocast a bias and a weight's gradient are float32, which changes no main loop.
    views = (replace(one, dtype=problem.dtype) if one.buffer in ("weight", "bias") else one for one in problem.views)
    tensors = [(one.buffer, one.shape[1], one.dtype, one.aligned) if len(one.shape) == 2 else one for one in views]
    sizes = {"window": window, "taps": problem.taps, "rows": size_class(problem.input_rows, (FEW_ROWS, 4096))}
    return _how(problem) | {"kind": "sparse", "pool": getattr(problem, "pool", None), "tensors": tensors} | sizes


def _sequence_bucket(problem: SequenceProblem) -> dict[str, Any]:
    """The small tensors count only by being there."""
    large = [view for view in (problem.x, problem.y, problem.input, problem.state) if view]
    tensors = [(view.buffer, view.dtype, _layout(view)) for view in large]
    whole_rows = all(view.vector(2) * view.itemsize >= _WIDE_LOAD for view in large if _layout(view) == "rows")
    sizes = (size_class(problem.y.shape[0], (1, 4, 16, 64)), size_class(problem.y.shape[2], (1, 16, 64)))
    own = {"kind": "sequence", "window": problem.window, "weight": problem.weight.shape, "tensors": tensors}
    has = sorted(view.buffer for view in problem.views)
    return _how(problem) | own | {"sizes": sizes, "has": has, "whole_rows": whole_rows}


def _layout(view: View) -> str:
    """Which way a tensor can be loaded."""
    long_axes = [axis for axis in range(2, len(view.shape)) if view.shape[axis] > 1]
    if any(size > 1 and not stride for size, stride in zip(view.shape, view.strides, strict=True)):
        return "broadcast"
    if long_axes and view.channels_last:
        return f"channels in runs of {view.vector(1)}"
    return "rows" if not long_axes or view.strides[long_axes[-1]] == 1 else "scattered"
