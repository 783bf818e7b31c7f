"""A problem on random tensors, to check a plan's values before its time counts."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from convgen.codegen.planning.problem import ConvProblem, Problem
from convgen.codegen.planning.view import View
from convgen.codegen.specs.epilogue import PLAIN, SAVED, SUM, Epilogue
from convgen.codegen.specs.geometry import RESULT_OF
from convgen.codegen.specs.pooling import NO_TAP
from convgen.codegen.specs.sequences import INDICES
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.values import DTYPES
from convgen.runtime.base.tensors import Tensors, allocate, memory_of, widened
from convgen.runtime.calls.call import Call
from convgen.runtime.torch_backend.choices import as_indices, as_taps
from convgen.runtime.torch_backend.pointwise import Program, TorchEpilogue, along_channels, moments

# The largest error allowed, as a share of the largest expected value. Rounding stays a few times below these.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "tf32": 4e-3, "float16": 2e-3, "bfloat16": 1.2e-2}
_OF_FACTORS = {"int8": 1e-5, "float8_e4m3fn": 1e-3}  # their products are exact, but an H100 adds FP8's with 14 bits
_INT8_TERMS = 16  # that are not zero, in a sum


def tolerance(dtype: str, tf32: bool = False) -> float:
    return _OF_FACTORS.get(dtype) or TOLERANCES["tf32" if tf32 and dtype == "float32" else dtype]


def relative_error(got: Tensor, expected: Tensor, usual: float = 0) -> float:
    """The largest difference over the largest expected value. NaN, as in an unwritten cell, gives infinity.

    A few sums can all happen to cancel, so for those the `usual` size of a sum is the least to divide by.
    """
    if got.shape != expected.shape:
        return math.inf
    if not got.numel():
        return 0.0
    least = max(usual / 2 if got.numel() < 64 else 0, 1e-30)
    # A max pool's empty window is rightly infinite.
    got = got.to(expected.dtype)
    difference = (got - expected).masked_fill(got == expected, 0)
    error = float(difference.abs().max() / expected.nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=least))
    return math.inf if math.isnan(error) else error


def usual_size(spec: Spec) -> float:
    """Of a result on `random_operands`. A pool's products are exact, so its errors shrink with its results."""
    return 0 if spec.pool else 1


def random_operands(call: Call, problem: Problem, seed: int = 0) -> Tensors:
    """With the problem's strides, and scaled so that sums stay near 1. The global random state is left alone."""
    generator = torch.Generator(call.place).manual_seed(seed)
    terms = problem.flops / 2 / max(math.prod(problem.result.shape), 1)
    scaled = "y" if problem.pass_name == "grad_weight" else "weight"
    own = [one.name for each in _formulas(problem) if each.formula for one in each.formula.operands]

    def draw(view: View) -> Tensor:
        tensor = allocate(view, call.place)
        if view.buffer == "choices":
            return _fill_choices(call, tensor, generator)
        memory = memory_of(tensor)
        drawn = memory if view.dtype in DTYPES else torch.empty_like(memory, dtype=torch.float32)
        if view.buffer in own:
            drawn.uniform_(0.5, 1.5, generator=generator)  # it may be a divisor, or stand under a root
        elif tensor.is_floating_point():
            drawn.normal_(std=max(terms, 1) ** -0.5 if view.buffer == scaled else 1, generator=generator)
        else:  # larger sums would saturate an 8-bit result, and then any kernel would seem right
            kept = torch.empty_like(drawn).bernoulli_(min(_INT8_TERMS / max(terms, 1), 1), generator=generator)
            drawn.normal_(std=2, generator=generator).mul_(kept if view.buffer == scaled else 1).round_()
        memory.copy_(drawn)
        return tensor

    results = (RESULT_OF[problem.pass_name], "extra")
    tensors = {view.buffer: draw(view) for view in problem.views if view.buffer not in results}
    call.make_plausible(tensors, generator)
    if isinstance(problem, ConvProblem) and problem.prologue:
        _steady(problem.prologue, SUM, tensors[problem.prologue_of], tensors, generator)
    elif SAVED in tensors:
        _steady(problem.epilogue, SAVED, tensors[SAVED], tensors, generator)
    return tensors


def _formulas(problem: Problem) -> list[Epilogue]:
    prologue = problem.prologue if isinstance(problem, ConvProblem) else None
    return [one for one in (problem.epilogue, prologue) if one and one.formula]


def _steady(expression: Epilogue, name: str, x: Tensor, tensors: Tensors, generator: torch.Generator) -> None:
    """Draws those cells of the op's input again at which the prologue, or its derivative, has no value or jumps."""
    if any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True)):
        return
    program = Program((expression.expression, *expression.sums.values()))
    operands = {one.name: along_channels(widened(tensors[one.name]), x.ndim) for one in expression.operands}
    for low, high in ((0.5, 1.5), (-1.5, -0.5), (1.5, 4.0), (-0.5, 0.5), (0.5, 1.5)):
        wide = widened(x)
        ends = [program({SUM: wide.new_ones(())} | operands | {name: wide + step}, name) for step in (-1e-4, 1e-4)]
        is_steady = torch.ones_like(x, dtype=torch.bool)
        for below, above in zip(*ends, strict=True):
            is_steady &= ((above - below).abs() < 1e-2) & (above.abs() < 1e3)
        if is_steady.all():
            return
        x.copy_(x.where(is_steady, torch.empty_like(x).uniform_(low, high, generator=generator)))


def _fill_choices(call: Call, choices: Tensor, generator: torch.Generator) -> Tensor:
    """Those of a pool on random values; for max_unpool, distinct cells while they last."""
    if call.spec.op == "max_unpool":
        count, cells = math.prod(choices.shape[2:]), math.prod(call.geometry.y[2:])
        order = torch.randperm(max(count, cells), generator=generator, device=call.place)[:count]
        wanted = order.masked_fill(order >= cells, -1).reshape(choices.shape[2:]).expand(choices.shape)
    else:
        x = torch.randn(call.geometry.x, generator=generator, device=call.place)
        wanted = call.on_torch("forward", {"x": x}, PLAIN, with_extra=True)[1]
        wanted = as_taps(call.geometry, wanted) if choices.dtype == torch.uint8 else wanted
    for dim, stride in enumerate(choices.stride()):  # a broadcast axis holds one value
        wanted = wanted if stride else wanted.narrow(dim, 0, 1)
    choices.as_strided(wanted.shape, choices.stride()).copy_(wanted)
    return choices


class Trial:
    def __init__(self, call: Call, problem: Problem, float64: bool = False) -> None:
        self.call, self.problem = call, problem
        self._prologue = problem.prologue if isinstance(problem, ConvProblem) else None
        self.operands = random_operands(call, problem)
        self.results = {view.buffer: allocate(view, call.place) for view in problem.results}
        self.tensors = self.operands | self.results | call.tables(problem.pass_name)
        # One step wider, so that the reference's own rounding does not count against a kernel.
        self._wide = torch.float32 if problem.itemsize == 2 and not float64 else torch.float64
        expected = self.on_torch(self._widened())
        self._expected = [one.to(self._wide) if problem.epilogue.out_dtype else one for one in expected]
        self._slack = self._spreads(rounds=bool(self._prologue) or problem.window.upsamples)

    def _widened(self) -> Tensors:
        """A pass may change some in place, so those are copies."""
        changed = [view.buffer for view in self.problem.updated]
        return {
            name: one if name in ("choices", *INDICES) else one.to(self._wide, copy=name in changed)
            for name, one in self.operands.items()
        }

    def on_torch(self, operands: Tensors) -> tuple[Tensor, ...]:
        problem = self.problem
        return self.call.on_torch(problem.pass_name, operands, problem.epilogue, problem.with_extra, self._prologue)

    def _spreads(self, rounds: bool) -> Sequence[Tensor | float | None]:
        """How far the sum's own rounding can move each result. A user's formula may have jumps and poles.

        `rounds` says that the sum, or a factor that was computed first, passes through the tensors' type.
        """
        if not (self.problem.epilogue.formula or self.problem.epilogue.out_dtype):
            return [0.0 if self._prologue else None] * 2
        problem, epilogue, operands = self.problem, TorchEpilogue(self.problem.epilogue), self._widened()
        factors = {
            name: one for name, one in operands.items() if all(name != own.name for own in problem.epilogue.operands)
        }
        (total,) = self.call.on_torch(problem.pass_name, factors, PLAIN, False, self._prologue)
        # PyTorch's float32 may use TF32, which is exact on 16-bit operands.
        share = max(
            tolerance(problem.sum_dtype, problem.tf32),
            tolerance(problem.dtype) / 4 if rounds or problem.itemsize == 1 else 0,
        )
        step = share * float(total.nan_to_num(0, 0, 0).abs().max())
        below, above = (epilogue(total + sign * step, operands, problem.with_extra) for sign in (-1, 1))
        ends = list(zip(below, above, self._expected, strict=True))[: 1 + problem.with_extra]
        return [torch.maximum((low - at).abs(), (high - at).abs()) for low, high, at in ends]

    def error(self, run: Callable[[Tensors], object], rounds_sum: bool = False) -> float:
        """As a multiple of the tolerance, on poisoned results. `rounds_sum`: `run` stores that before the epilogue."""
        problem, tensors = self.problem, dict(self.tensors)
        for result in self.results.values():
            result.fill_(math.nan if result.is_floating_point() else min(NO_TAP - 1, torch.iinfo(result.dtype).max))
        for view in problem.updated:
            self.results[view.buffer].copy_(self.operands[view.buffer])
        run(tensors)
        got, expected, count = [tensors[name] for name in self.results], self._expected, 1 + problem.with_extra
        if problem.epilogue.moments:  # of the result as it came out, whatever jumps that has taken
            axes = [0, *range(2, got[0].ndim)][problem.epilogue.tallies_samples :]
            expected = [*expected[:count], *moments(got[0].to(expected[-1].dtype), axes)]
        slack = self._spreads(rounds=True) if rounds_sum else self._slack
        errors = map(self._difference, got, expected, [*slack[:count], 0.0, 0.0])
        least = max(tolerance(problem.dtype, problem.tf32), TOLERANCES.get(problem.epilogue.out_dtype or "", 0))
        # The sums for a weight may have a narrower type than x.
        limits = [*[least] * count, *(max(least, TOLERANCES[view.dtype]) for view in problem.results[count:])]
        return max(error / limit for error, limit in zip(errors, limits, strict=True))

    def _difference(self, got: Tensor, expected: Tensor, slack: Tensor | float | None) -> float:
        if slack is not None:
            limits = torch.finfo(got.dtype if got.is_floating_point() else torch.float32)
            # Neither test holds for NaN. And a formula can take ordinary sums out of their type's range.
            steady = (slack < (1 + expected.abs()) / 4) & (expected.abs() + slack < limits.max / 2)
            slack = slack + limits.smallest_normal * limits.eps
            got = got - (got - expected).clamp(-slack, slack)  # type: ignore[arg-type]
            got, expected = got.where(steady, 0), expected.where(steady, 0)
        if got.is_floating_point():
            return relative_error(got, expected, usual_size(self.call.spec))
        chosen = got if self.problem.sparse else as_indices(self.call.geometry, got)
        return 0.0 if torch.equal(chosen, expected) else math.inf
