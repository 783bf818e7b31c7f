"""Puts a forward pass into a graph as Triton kernels, so that AOTInductor's package needs no operator of convgen's."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from convgen.codegen import any_size, planner
from convgen.codegen.emit.text import block
from convgen.codegen.errors import SpecError
from convgen.codegen.planning.plan import Launch, Plan, Type
from convgen.codegen.planning.problem import Problem
from convgen.codegen.planning.view import View, dense_strides
from convgen.codegen.specs import sizes
from convgen.codegen.specs.sizes import Size
from convgen.codegen.standalone.stages import stages
from convgen.codegen.step import Step
from convgen.runtime.base import torch_internals
from convgen.runtime.base.tensors import TORCH_DTYPES, Tensors, is_known
from convgen.runtime.calls.call import Call, Pass, Results
from convgen.runtime.gpu import kernels
from convgen.runtime.passes import operator_format
from convgen.runtime.tuning.contest import Contest
from convgen.runtime.tuning.entries import digest

Evaluate = Callable[[Any], Any]  # a plan's number, for the graph's sizes


def run(one: Pass, tensors: Tensors) -> Results:
    """It raises a `SpecError`, before it adds anything to the graph, where that cannot be done."""
    step, call = _step(one)
    stage = stages(step)["forward"]
    plan = (
        _chosen(call, stage.problem)
        if is_known(step.shape)
        else any_size.plan(stage.problem, call.kernel_device.target)
    )
    entries = [_entry(launch, not is_known(step.shape)) for launch in plan.launches]
    given = dict(zip(any_size.names(step.spec), one.call.geometry.input_shape, strict=True))

    def evaluate(number: Any) -> Any:
        return sizes.value(number, given, torch.sym_max)

    # Every tensor goes in with one axis, so that Inductor cannot pad its strides.
    like, inputs = tensors[step.spec.input_name], stage.inputs.values()
    buffers = {view.buffer: _flat(tensors[view.buffer], view) for view in inputs}
    for view in (*stage.results.values(), *plan.scratch.values()):
        buffers[view.buffer] = like.new_empty(evaluate(view.cells), dtype=TORCH_DTYPES[view.dtype])
    for launch, (function, parameters) in zip(plan.launches, entries, strict=True):
        arguments = [buffers[each] if isinstance(each, str) else evaluate(each) for each in parameters]
        torch.library.wrap_triton(function)[(evaluate(launch.programs),)](
            *arguments, num_warps=launch.warps, num_stages=launch.stages
        )
    result, *others = (_shaped(buffers[view.buffer], view, evaluate) for view in stage.results.values())
    extra = one.call.laid_out(others.pop(0)) if one.with_extra else None
    return one.call.laid_out(result), extra, *others


def _step(one: Pass) -> tuple[Step, Call]:
    """With the call at the sizes that were traced. The step's are formulas where any of the graph's is a symbol."""
    spec, geometry = one.call.spec, one.call.geometry
    is_own = (one.name, one.epilogue, one.prologue) == (one.call.own_name, spec.epilogue, spec.prologue)
    if not is_own or one.with_extra != spec.return_indices or spec.op == "max_unpool":
        raise SpecError("it is not the forward pass of a convolution or a pool")
    shapes = [
        tuple(map(torch_internals.example_size, shape)) for shape in (geometry.input_shape, geometry.result_shape)
    ]
    source, result = (tuple(size or 0 for size in shape) for shape in shapes)
    is_fixed = geometry.input_shape[2:] if spec.transposed else geometry.result_shape[2:]
    if not all(source + result) or (spec.output_size and not is_known(is_fixed)):
        raise SpecError("its sizes depend on values, or its output_size varies")
    call = operator_format.dense_call(
        operator_format.read(operator_format.text(one), source, result, one.call.dtype, one.call.place)
    )
    call.check_kernels_run()
    if is_known(geometry.input_shape):
        return Step(call.traced_spec, source, one.tf32), call
    spec = call.traced_spec if is_known(geometry.input_shape[1:2]) else replace(call.traced_spec, in_channels=None)
    return Step(spec, any_size.shape(spec), one.tf32), call


def _chosen(call: Call, problem: Problem) -> Plan:
    """The fastest in the cache, or else by the model. A graph gets no descriptor, and no part of a tensor."""
    contest = Contest(call, problem, torch_races=False)
    ranked = map(contest.plan, range(len(contest.entry.ranking) if contest.entry else 0))
    faulty = contest.entry.faulty if contest.entry else ()
    for plan in (*ranked, *planner.candidates(problem, contest.device.target)):
        if plan and not (
            plan.parts or any(one.descriptors for one in plan.launches) or any(one.names(plan) for one in faulty)
        ):
            return plan
    return any_size.plan(problem, contest.device.target)


def _is_last(view: View) -> bool:
    return len(view.shape) > 2 and view != view.reshaped(view.shape, dense_strides(view.shape))


def _flat(tensor: Tensor, view: View) -> Tensor:
    """In the plan's order. An operator has its operands expanded, and a plan only the cells that differ."""
    if tensor.ndim < len(view.shape):
        return tensor[: view.shape[1]].contiguous()
    tensor = tensor[tuple(slice(1 if size == 1 else None) for size in view.shape)]
    return (tensor.movedim(1, -1) if _is_last(view) else tensor).contiguous().view(-1)


def _shaped(flat: Tensor, view: View, evaluate: Evaluate) -> Tensor:
    shape = list(map(evaluate, view.shape))
    return flat.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if _is_last(view) else flat.view(shape)


def _entry(launch: Launch, is_general: bool) -> tuple[Any, list[Any]]:
    """A kernel that calls the launch's, and what it takes: buffers by name, and the numbers that vary.

    All else is written out. Inductor would make an integer that is 1 a constant, which kernels do not expect.
    """
    loaded, parameters, passed = kernels.load(launch.kernel), dict[Any, str](), []
    for name in loaded.parameters:
        match given := launch.arguments[name]:
            case Size() if name.isupper():
                raise SpecError("its kernel is compiled for a size that varies")
            case View():
                passed.append(parameters.setdefault(given.buffer, name))
            case Size():
                passed.append(f"tl.cast({parameters.setdefault(given, name)}, tl.int64)")
            case Type(kind):  # a size that varies has no bound
                passed.append("tl." + {"INDEX": "int64", "UNSIGNED": "uint64"}.get(name if is_general else "", kind))
            case int() if not name.isupper():
                passed.append(f"tl.full((), {given}, tl.int{32 if abs(given) < 2**31 else 64})")
            case _:
                passed.append(repr(given))
    inner = loaded.function.__name__
    source = block(f"def {inner}_in_graph({', '.join(parameters.values())}):", f"{inner}({', '.join(passed)})")
    return _defined(source, loaded.function), list(parameters)


@cache
def _defined(source: str, inner: Any) -> Any:
    header = "import triton\nimport triton.language as tl\n\n\n@triton.jit\n"
    name, namespace = f"{inner.__name__}_in_graph", {"__name__": inner.__module__, inner.__name__: inner}
    return kernels.define(f"{header}{source}\n", f"{name}.{digest(source)}.py", name, namespace)
