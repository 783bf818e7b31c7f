"""What one training step of a spec runs, for the tools that work from specs instead of calls."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from convgen.codegen import planner
from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning import sparse
from convgen.codegen.planning.plan import Plan
from convgen.codegen.planning.problem import ConvProblem, PoolProblem, Problem, Task, sum_dtype
from convgen.codegen.planning.sequence import SequenceProblem, sequence_task
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View, dense_strides, is_channels_last
from convgen.codegen.schedules.helpers import epilogue_grad
from convgen.codegen.specs import geometry, sequences, tensor_types, values
from convgen.codegen.specs.epilogue import PLAIN, SAVED, SUM, Epilogue
from convgen.codegen.specs.geometry import Geometry
from convgen.codegen.specs.ops import PASSES
from convgen.codegen.specs.pointwise import GRAD
from convgen.codegen.specs.prologue import Prologue
from convgen.codegen.specs.spec import Spec
from convgen.codegen.specs.use import Use

_USUAL_ROWS = 100_000


@dataclass(frozen=True)
class Step:
    """A spec on one input shape, with tensors that lie as its `dtype` and `layout` say."""

    spec: Spec
    shape: tuple[int, ...]
    tf32: bool = True  # PyTorch's default for convolutions

    @property
    def geometry(self) -> Geometry:
        return geometry.resolve(self.spec, self.shape)

    @property
    def dtype(self) -> str:
        return self.spec.assumed_dtype

    def dtype_of(self, name: str) -> str:
        """Of a tensor other than x, by its name in a call."""
        return tensor_types.of(self.spec, name, self.dtype)

    @property
    def channels_last(self) -> bool:
        return self.spec.layout == "channels_last"

    def problem(self, pass_name: str, training: bool = True) -> Problem:
        """For the op's own pass: a transposed convolution's forward pass is an input gradient."""
        sizes, pool = self.geometry, self.spec.pool
        # As in a call, the result lies as the input seems to, which axes of one cell can leave open.
        last = is_channels_last(self.shape, dense_strides(self.shape, self.channels_last))
        if pool:
            dtype = sum_dtype(self.dtype) if self.spec.op == "lp_pool" else self.dtype  # it pools widened powers
            remembers = pass_name == "forward" and pool.selects and (training or pool.returns_indices)
            return replace(PoolProblem.dense(sizes, pool, pass_name, dtype, last), with_extra=remembers)
        weight_last = (self.spec.weight_layout or self.spec.layout) == "channels_last"
        problem = ConvProblem.dense(sizes, sizes.swap(pass_name), self.dtype, weight_last, self.tf32)
        # As in PyTorch, a weight that alone is channels last makes results and gradients so.
        results_last, given = last or self.spec.weight_layout == "channels_last", "y" if self.spec.transposed else "x"
        layouts = {"x": results_last, "y": results_last} | ({} if pass_name == "grad_input" else {given: last})
        problem = problem.replacing(
            **{name: View.dense(name, sizes.shape_of(name), self.dtype, layout) for name, layout in layouts.items()}
        ).with_prefix(sizes.prefix)
        if pass_name == "grad_weight":
            return replace(self._fused(problem, PLAIN, self.spec.prologue), with_extra=self.spec.sums_bias_with_weight)
        return self._with_epilogue(problem, training) if pass_name == "forward" else problem

    def _with_epilogue(self, problem: ConvProblem, training: bool) -> Problem:
        epilogue = self.spec.of_kernels.epilogue
        return replace(
            self._fused(problem, epilogue, self.spec.prologue),
            with_extra=training and epilogue.has_extra and not self.spec.quantised,
        )

    def _fused(self, problem: ConvProblem, epilogue: Epilogue, prologue: Prologue | None) -> ConvProblem:
        """With operands that are dense, each in the layout of the tensor that it meets."""
        spec, views = self.spec, {}
        source, result = (problem.y, problem.x) if spec.transposed else (problem.x, problem.y)
        shapes = spec.operand_shapes(source.shape if problem.sparse else self.shape, result.shape)
        for arguments, like in ((spec.arguments, result), (spec.prologue_arguments, source)):
            for name, one in arguments.items():
                if one.per_channel:
                    views[one.name] = View.of(
                        one.name, like.shape[1:2], (int(math.prod(shapes[name]) > 1),), self.dtype
                    )
                elif problem.sparse or shapes[name] == like.shape:  # sparse kernels read whole rows
                    views[one.name] = like.renamed(one.name)
                else:
                    views[one.name] = View.dense(one.name, shapes[name], self.dtype, like.channels_last)
                views[one.name] = replace(views[one.name], dtype=self.dtype_of(name))
        views[SAVED] = View.dense(SAVED, source.shape, self.dtype, self.channels_last)
        used = (*epilogue.operands, *(prologue.operands if prologue else ()))
        return problem.fusing(epilogue, prologue, spec.input_name, {one.name: views[one.name] for one in used})

    def problems(self, pass_name: str, training: bool = True) -> list[Problem]:
        """`problem`, and then the other forms in which calls can meet that pass."""
        first = self.problem(pass_name, training)
        forms = [first, self.problem(pass_name, training=False)]
        if isinstance(first, PoolProblem) and first.choices and not first.sparse:
            # PyTorch's forward pass leaves indices.
            forms.append(replace(first, choices=replace(first.choices, dtype="int64")))
        if isinstance(first, ConvProblem) and pass_name == "grad_input":
            forms += [self._fused(first, epilogue, None) for epilogue in _input_epilogues(self.spec)]
        if pass_name == "grad_weight":  # a bias may be frozen, and in a compiled graph Inductor sums its gradient
            forms.append(replace(first, with_extra=False))
        return list(dict.fromkeys(forms))

    def needed(self, passes: Collection[str] = PASSES) -> list[str]:
        """Those of `passes` that the op's model runs."""
        return [name for name in self.spec.runs if name in passes]

    def trains(self, passes: Collection[str] = PASSES) -> bool:
        """Whether the forward pass must keep what a backward pass needs."""
        return self.needed(passes) != ["forward"]

    def needed_problems(self, passes: Collection[str] = PASSES) -> list[tuple[str, Problem]]:
        return [(name, problem) for name in self.needed(passes) for problem in self.problems(name, self.trains(passes))]

    def epilogue_grad(self, pass_name: str, target: Target) -> Plan | None:
        """The helper that starts the backward pass, if it counts towards `pass_name`: the first pass that needs it."""
        spec, epilogue, forward = self.spec.of_kernels, self.spec.of_kernels.epilogue, self.problem("forward")
        first = "grad_input" if not epilogue.only_adds and "grad_input" in spec.runs else "grad_weight"
        if pass_name != first or not isinstance(forward, ConvProblem) or spec.sums_bias_with_weight:
            return None
        if epilogue.narrows or spec.quantised:
            return None
        given, written = self.epilogue_views()
        has_work = any(view != given[GRAD] for view in written.values())
        return epilogue_grad.plan_for(epilogue, given, written, target) if has_work else None

    def epilogue_views(self, types: Mapping[str, str] = {}) -> tuple[dict[str, View], dict[str, View]]:
        """What that helper reads, and where the gradients of the sum and the operands go, some in other `types`."""
        epilogue, forward = self.spec.of_kernels.epilogue, self.problem("forward")
        assert isinstance(forward, ConvProblem)
        result, reads = forward.result, epilogue.derivative.reads
        tensors = {GRAD: result, SAVED: forward.extra or result, **forward.named_operands}
        for one in (epilogue.operand(name) for name in reads if name not in tensors):  # for the moments
            tensors[one.name] = View.dense("", one.shape(result.shape), forward.sum_dtype) if one.is_summed else result
        given = {name: tensors[name].renamed(name) for name in (GRAD, *reads)}
        wanted = {SUM: self.dtype} | {one.name: tensors[one.name].dtype for one in epilogue.operands} | dict(types)
        return given, epilogue_grad.results(epilogue, given, wanted)


@dataclass(frozen=True)
class SparseStep(Step):
    result_rows: int | None = None  # once sites have been drawn; until then, they are estimated

    @property
    def rows(self) -> int:
        return self.spec.rows or min(-(-self.shape[0] * math.prod(self.shape[2:]) // 8), _USUAL_ROWS)

    def problem(self, pass_name: str, training: bool = True) -> Problem:
        spec, sizes, taps = self.spec, self.geometry, self.spec.window.taps
        expected = self.rows if spec.sites == "input" else sparse.expected_rows(spec.window, self.rows, spec.transposed)
        cells = sizes.result_shape[0] * math.prod(sizes.result_shape[2:])
        rows = (self.rows, min(expected, cells, values.MAX_ROWS) if self.result_rows is None else self.result_rows)
        sizes = sparse.flattened(sizes, *(rows[::-1] if spec.transposed else rows), taps)
        dtype = sum_dtype(self.dtype) if spec.dense_op == "lp_pool" else self.dtype
        strides = () if spec.pool else sparse.weight_strides(sizes.weight, spec.weight_layout, spec.transposed)
        problem = sparse.problem(sizes, taps, spec.pool, sizes.swap(pass_name), dtype, self.tf32, strides)
        if pass_name != "forward":
            return problem
        if isinstance(problem, ConvProblem):
            return self._with_epilogue(problem, training)
        return replace(problem, with_extra=bool(spec.pool and spec.pool.selects and (training or spec.return_indices)))


@dataclass(frozen=True)
class SequenceStep(Step):
    """On the sequence kernels. A pool of states has twice as many slots as the batch has rows."""

    def problem(self, pass_name: str, training: bool = True) -> Problem:  # noqa: ARG002 - it keeps nothing for that
        spec, (batch, channels, length), last = self.spec, self.shape, self.channels_last
        problem = SequenceProblem.dense(self.geometry, pass_name, self.dtype, last, False)
        shapes: dict[str, tuple[int, ...]] = {"prefix": (batch, channels, spec.prefix)} if spec.prefix else {}
        shapes |= {"input": self.shape} if problem.transposed else {}
        shapes |= {} if spec.state is None else {"state": (batch * (1 + spec.state_slots), channels, spec.state)}
        views = {name: View.dense(name, shape, self.dtype, last) for name, shape in shapes.items()}
        small = {"weight": problem.weight.shape, "bias": (channels,), "sequence_ids": (batch, length)}
        for name in ("weight", *(name for name in ("bias", *sequences.INDICES) if getattr(spec, name))):
            views[name] = View.dense(name, small.get(name, (batch,)), self.dtype_of(name))
        with_extra = bool(spec.prefix if problem.transposed else spec.return_prefix and problem.kept)
        return replace(problem.fusing(spec.epilogue, None, "x", views), with_extra=with_extra)

    def epilogue_grad(self, pass_name: str, target: Target) -> None:
        """The backward kernel does that work too."""


def step_of(spec: Spec, shape: tuple[int, ...], tf32: bool = True) -> Step:
    """Where sequence keys come to a plain convolution, it is the step of that one."""
    if spec.has_sequence_kernels:
        return SequenceStep(spec, shape, tf32)
    if spec.sequential:
        shapes = [sequences.restated_shape(spec, one) for one in (shape, *spec.shapes)]
        use = spec.use or Use(tuple(spec.runs.items()))
        spec, shape = replace(sequences.restated(spec), shapes=shapes[1:], use=use), shapes[0]
    return (SparseStep if spec.sparse else Step)(spec, shape, tf32)


def steps(spec: Spec, tf32: bool = True) -> list[Step]:
    """One for each of the spec's shapes that has any work."""
    return [step_of(spec, shape, tf32) for shape in spec.shapes if shape[0]]


def kernels(spec: Spec) -> Iterator[Kernel]:
    """Every kernel that a call of this op, or its backward pass, can launch."""
    if spec.has_sequence_kernels:
        for pass_name in spec.passes:
            given = (spec.window, spec.epilogue, bool(spec.prefix), sequences.declared(spec))
            yield from planner.kernels(sequence_task(pass_name, *given))
        return
    spec = sequences.restated(spec) if spec.sequential else spec.of_kernels
    own_pass = "grad_input" if spec.transposed else "forward"
    if spec.quantised:
        for prefix in {False, bool(spec.prefix)}:
            yield from planner.kernels(Task(own_pass, spec.window, spec.epilogue, _channels(spec), prefix))
        return
    for pass_name in spec.passes:
        own = pass_name == own_pass
        # Second derivatives run the op's own pass without its epilogue, and on a prefix and x that are one tensor.
        is_of_input = not own and pass_name != "grad_weight"
        epilogues = {PLAIN, spec.epilogue} if own else {PLAIN, *(_input_epilogues(spec) if is_of_input else ())}
        prefixes = {False, bool(spec.prefix) and pass_name != "grad_input"}
        for epilogue, prologue, prefix in product(epilogues, {None, None if is_of_input else spec.prologue}, prefixes):
            task = Task(pass_name, spec.window, epilogue, _channels(spec), prefix, spec.pool, spec.sparse, prologue)
            yield from planner.kernels(replace(task, prologue_of_y=bool(prologue) and spec.transposed and not own))
    if spec.bias or not spec.epilogue.only_adds:
        yield from epilogue_grad.kernels_for(spec.epilogue)
    if spec.prologue:
        yield from epilogue_grad.kernels_for(spec.prologue)


def _input_epilogues(spec: Spec) -> list[Epilogue]:
    """Those that the input's gradient can have. Beside a prefix it has none, as those cells are past the prologue."""
    return list(dict.fromkeys(spec.prologue.backwards.values())) if spec.prologue and not spec.prefix else []


def _channels(spec: Spec) -> tuple[int | None, int | None, int | None]:
    if spec.weight_shape is not None:
        groups: int = (spec.in_channels or 1) if spec.groups == "depthwise" else spec.groups
        return groups, spec.weight_shape[1], spec.weight_shape[0] // groups
    if spec.groups == "depthwise":
        return (None, None, 1) if spec.transposed else (None, 1, None)
    return spec.groups, None, None
