"""PyTorch's convolution, with one generated launch before it for the prologue and one after it for the epilogue.

That is the cheapest way to give PyTorch a fused pass. So it is what a fused kernel races, and what runs if that loses.
"""

from dataclasses import replace

import torch

from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import ConvProblem, Problem
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.helpers import pointwise as helpers
from convgen.codegen.specs import pointwise
from convgen.codegen.specs.epilogue import PLAIN
from convgen.runtime.base import scopes
from convgen.runtime.base.tensors import Tensors, allocate, view_of, without_autocast
from convgen.runtime.calls.call import Call


def is_worth_it(problem: Problem) -> bool:
    """Whether PyTorch alone would make more passes. It gives a result of another type only from wider factors."""
    if not isinstance(problem, ConvProblem) or problem.task.family != "convolution" or problem.epilogue.out_dtype:
        return False
    operators = sum(isinstance(term, pointwise.Pointwise) for term in pointwise.terms(problem.epilogue.expression))
    return bool(problem.prologue or problem.epilogue.planes or problem.epilogue.formula or operators > 1)


class BesideTorch:
    """It is called like a `Launcher`, but puts PyTorch's tensor in the place of the result's buffer."""

    def __init__(self, call: Call, problem: Problem) -> None:
        from convgen.runtime.gpu.launcher import Launcher  # it imports Triton

        assert isinstance(problem, ConvProblem)
        self._call, self._problem = call, problem
        self._before = self._after = None
        if problem.prologue:
            source: View = getattr(problem, problem.prologue_of)
            self._entered = View.dense("entered", source.shape, source.dtype, source.channels_last)
            self._before = Launcher(Plan("pointwise", helpers.ahead(problem, self._entered)), call.package)
        if problem.epilogue != PLAIN:
            self._after = Launcher(Plan("pointwise", helpers.behind(problem)), call.package)
        bare = replace(problem, with_extra=False).replacing(epilogue=PLAIN, prologue=None)
        self._factors = [view.buffer for view in bare.views if view != bare.result]

    def __call__(self, tensors: Tensors) -> None:
        problem, name = self._problem, self._problem.result.buffer
        del tensors[name]  # so that PyTorch can take its memory
        factors = {one: tensors[one] for one in self._factors}
        if self._before:
            factors[problem.prologue_of] = allocate(self._entered, self._call.place)
            self._before(tensors | {"entered": factors[problem.prologue_of]})
        sums_bias = problem.with_extra and problem.pass_name == "grad_weight"
        with without_autocast(self._call.place), scopes.own_operators.raised(), torch.no_grad():
            result, *extra = self._call.on_torch(problem.pass_name, factors, PLAIN, sums_bias)
        tensors[name] = result.detach() if view_of(name, result) == problem.result else self._as_planned(result)
        tensors |= zip(("extra",), extra, strict=False)
        if self._after:
            self._after(tensors)

    def _as_planned(self, result: torch.Tensor) -> torch.Tensor:
        """A crop can leave PyTorch's tensor off its alignment."""
        return allocate(self._problem.result, self._call.place).copy_(result)
