"""An op's forward and backward pass as stages. Each is one plan, with its tensors by the package's names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import ConvProblem, Problem, sum_dtype
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.helpers import epilogue_grad
from convgen.codegen.specs.epilogue import OUTCOME, SAVED, SUM, Epilogue, Operand
from convgen.codegen.specs.pointwise import GRAD
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import Step

Views = dict[str, View]
WIDE = "_wide"  # ends the name of a helper's second stage, for operands that come in another type than planned


@dataclass(frozen=True)
class Stage:
    inputs: Views  # as the caller has them, so an operand has one cell on each axis along which it does not vary
    results: Views
    problem: Problem  # for a helper, the pass that it belongs to
    helper: Callable[[Target], Plan] | None = None
    gradients: Mapping[str, str] | None = None  # of a helper: where each gradient is among its tensors


def stages(step: Step) -> dict[str, Stage]:
    """By name. "training" is the forward pass where that keeps more than it does for inference."""
    spec, found = step.spec, dict[str, Stage]()
    for name, training in (("forward", False), ("training", True)):
        problem = step.problem("forward", training)
        if not training or problem != found["forward"].problem:
            results = {"y": problem.result} | (
                {"choices" if spec.pool else SAVED: problem.extra} if problem.extra else {}
            )
            results |= {view.buffer: view for view in problem.totals}
            found[name] = Stage(_inputs(step, problem, {spec.input_name: "x"}), results, problem)
    arriving = "x" if spec.transposed else "y"
    back = step.problem("grad_input")
    if spec.pool:
        return found | {"grad_input": Stage(_inputs(step, back, {arriving: GRAD}), {"grad_x": back.result}, back)}

    if not spec.sums_bias_with_weight:
        found |= _both("epilogue_grad", partial(_through_epilogue, step), step, spec.epilogue)
    if fuses_prologue(spec):
        back = next(one for one in step.problems("grad_input") if one.epilogue == spec.prologue.backwards[True])
    results = {"grad_x": back.result} | {view.buffer: view for view in back.totals}
    found["grad_input"] = Stage(_inputs(step, back, {arriving: GRAD, SAVED: "x"}), results, back)
    if spec.prologue and not fuses_prologue(spec):
        found |= _both("prologue_grad", partial(_through_prologue, step), step, spec.prologue)
    weight = step.problem("grad_weight")
    results = {"grad_weight": weight.result} | ({"grad_bias": weight.extra} if weight.extra else {})
    return found | {
        "grad_weight": Stage(_inputs(step, weight, {arriving: GRAD, spec.input_name: "x"}), results, weight)
    }


def fuses_prologue(spec: Spec) -> bool:
    """Whether its derivative is the epilogue of the input's gradient."""
    return bool(spec.prologue) and not spec.prefix and all(one.is_summed for one in spec.prologue.operands)


def whole_operands(epilogue: Epilogue | None) -> list[str]:
    """The user's own whose gradients have a value for each cell."""
    return [one.name for one in _own(epilogue) if not one.is_summed]


def _own(epilogue: Epilogue | None) -> tuple[Operand, ...]:
    return epilogue.formula.operands if epilogue and epilogue.formula else ()


def _both(name: str, through: Callable[[dict[str, str]], Stage], step: Step, epilogue: Epilogue) -> dict[str, Stage]:
    """A user's operand may be float32, and its gradient may not fit 16 bits. A sum costs nothing to keep wide."""
    wide = {one.name: sum_dtype(step.dtype) for one in _own(epilogue)}
    whole = whole_operands(epilogue)
    planned = through({one: dtype for one, dtype in wide.items() if one not in whole})
    has_own = any(f"grad_{one}" in planned.results for one in whole)
    return {name: planned} | ({name + WIDE: through(wide)} if has_own else {})


def _inputs(step: Step, problem: Problem, names: Mapping[str, str]) -> Views:
    """Those with `names` of their own come first."""
    views = sorted(
        (view for view in problem.views if view not in problem.results), key=lambda one: one.buffer not in names
    )
    return {names.get(view.buffer, view.buffer): _as_given(step, view) for view in views}


def _as_given(step: Step, view: View) -> View:
    spec = step.spec
    shapes = spec.operand_shapes(step.shape, step.geometry.result_shape)
    for name, one in (*spec.arguments.items(), *spec.prologue_arguments.items()):
        if one.name == view.buffer != name:
            strides = (0, *view.strides, *[0] * spec.dims) if one.per_channel else view.strides
            return view.reshaped(shapes[name], strides)
    return view


def _through_epilogue(step: Step, types: dict[str, str]) -> Stage:
    given, written = step.epilogue_views(types)
    forward = step.problem("forward")
    names = {SAVED: SAVED if forward.extra else "y", OUTCOME: "y"}
    inputs = {names.get(name, name): _as_given(step, view) for name, view in given.items()}
    inputs |= {
        name: forward.totals[0].renamed(name) for name in ("mean", "mean_grad", "variance_grad") if name in given
    }
    return _helper(step.spec.epilogue, given, written, inputs, forward)


def _through_prologue(step: Step, types: dict[str, str]) -> Stage:
    prologue, forward = step.spec.prologue, step.problem("forward")
    assert isinstance(forward, ConvProblem)
    tensors = {GRAD: forward.source, SAVED: forward.source, **forward.named_operands}
    given = {name: tensors[name].renamed(name) for name in (GRAD, *prologue.derivative.reads)}
    wanted = {SUM: step.dtype} | {one.name: tensors[one.name].dtype for one in prologue.operands} | types
    inputs = {{GRAD: "grad_x", SAVED: "x"}.get(name, name): _as_given(step, view) for name, view in given.items()}
    return _helper(prologue, given, epilogue_grad.results(prologue, given, wanted), inputs, forward)


def _helper(epilogue: Epilogue, given: Views, written: Views, inputs: Views, problem: Problem) -> Stage:
    """Equal gradients are one tensor, which may be the one that arrives."""
    arriving = next(iter(inputs))
    names = {given[GRAD]: arriving}
    for name in (SUM, *(one.name for one in epilogue.operands)):  # `written` has an order that depends on the types
        names.setdefault(written[name], f"{arriving}_sum" if name == SUM else f"grad_{name}")
    results = {name: view for view, name in names.items() if name != arriving}
    gradients = {name: names[view] for name, view in written.items()}
    stage = Stage(inputs, results, problem, partial(epilogue_grad.plan_for, epilogue, given, written), gradients)
    return stage if results else replace(stage, helper=None)
