"""The launches that start a backward pass: through the epilogue, with its operands' sums.

The kernel computes every gradient, and stores those that it gets a pointer for. `emit/gradient.py` names the pointers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, RowsOf, Type, Work
from convgen.codegen.planning.problem import ConvProblem, sum_dtype
from convgen.codegen.planning.sparse import capacity
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, operand_arguments, power_of_two
from convgen.codegen.schedules.helpers.copies import TILE, repack
from convgen.codegen.schedules.helpers.partials import bias_sums
from convgen.codegen.schedules.schedule import Schedule, relaying
from convgen.codegen.specs.epilogue import SAVED, SUM, Epilogue
from convgen.codegen.specs.pointwise import GRAD
from convgen.codegen.specs.values import DTYPES


def with_bias_sum(inner: Schedule) -> Schedule:
    """A weight gradient that also owes the bias's, where its own kernel does not sum that on the way."""

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        bias_sum: tuple[Launch, ...] = ()
        if problem.pass_name == "grad_weight" and problem.extra:
            bias_sum = plan_for(Epilogue(bias=True), {GRAD: problem.y}, {"bias": problem.extra}, target).launches
        for plan in inner.plans(problem, target):
            if bias_sum and not any(view.buffer == "extra" for launch in plan.launches for view in launch.writes):
                plan = replace(plan, launches=(*bias_sum, *plan.launches))
            yield plan

    return relaying(plans, inner.kernels)


def kernel_for(epilogue: Epilogue) -> Kernel:
    own = {"formula": epilogue.formula} if epilogue.formula else {}
    words = replace(epilogue, bias=False, residual=False).words or ["bias"]
    words += ["frozen"] * bool(epilogue.formula and epilogue.formula.frozen)
    return Kernel.of("epilogue_grad", *words, activation=epilogue.activation, **own)


def results(epilogue: Epilogue, given: Mapping[str, View], wanted: Mapping[str, str]) -> dict[str, View]:
    """Where the gradients go: the sum's, and those of the operands that `wanted` names, each with its type.

    `given` has `GRAD`, and what else the derivative reads. Equal gradients share a buffer, which may be `GRAD`.
    """
    derivative, grad = epilogue.derivative, given[GRAD]
    like = _layout(given)
    shared: dict[tuple[str, bool], View] = {}
    found = {}
    for name, dtype in [(SUM, grad.dtype), *sorted(wanted.items(), key=lambda pair: -DTYPES[pair[1]])]:
        source, per_channel = derivative.source(name), name != SUM and epilogue.operand(name).per_channel
        if per_channel:
            view = View.dense(f"total_{source}", grad.shape[1:2], dtype)
        else:
            view = grad if derivative.gradients[name] == GRAD else replace(like, buffer=f"grad_{source}", dtype=dtype)
        found[name] = shared.setdefault((source, per_channel), view)
    return found


def plan_for(epilogue: Epilogue, given: Mapping[str, View], written: Mapping[str, View], target: Target) -> Plan:
    """Writes the `results` that are not there already. `SAVED` is dense."""
    if len(given[GRAD].shape) > 2:
        return _plan(epilogue, given, written, target)
    # A sparse tensor's features are dense rows, whose count the kernel is told at each launch.
    rows, channels = capacity(given[GRAD].shape[0]), given[GRAD].shape[1]
    given, written = (
        {name: view.reshaped((rows, channels), (channels, 1)) if view.shape[1:] else view for name, view in one.items()}
        for one in (given, written)
    )
    plan = _plan(epilogue, given, written, target)
    first, *rest = plan.launches
    return replace(plan, launches=(replace(first, arguments={**first.arguments, "batch": RowsOf(GRAD)}), *rest))


def _plan(epilogue: Epilogue, given: Mapping[str, View], written: Mapping[str, View], target: Target) -> Plan:
    source, grad = epilogue.derivative.source, given[GRAD]
    totals = {source(name): view for name, view in written.items() if len(view.shape) == 1}
    whole = {source(name): view for name, view in written.items() if len(view.shape) > 1 and view != grad}
    # The tensors that it reads in tiles need their positions on one axis.
    launches, tiled = [], {name: view for name, view in given.items() if len(view.shape) > 1}
    for name, view in tiled.items():
        if view.merged(2) is None:
            tiled[name], launch = repack(view, SCRATCH + name)
            launches.append(launch)
    laid_out = {} if SAVED in given or epilogue.only_adds else {"result": _layout(given)}
    flat = dict(zip(tiled | laid_out, _as_rows(*(tiled | laid_out).values()), strict=True))
    batch, channels, positions = flat[GRAD].shape

    block_c = min(power_of_two(channels), 64 if flat.get(SAVED, flat[GRAD]).channels_last else 4)
    block_rows = min(TILE // 2 // block_c, 512)
    blocks, channel_blocks = cdiv(batch * positions, block_rows), cdiv(channels, block_c)
    # A few steps take less time than a second launch to add up their sums.
    steps = blocks if totals and blocks <= 8 else cdiv(blocks, cdiv(8 * target.multiprocessors, channel_blocks))
    splits = cdiv(blocks, steps)
    sums = {name: bias_sums(splits, view, "bias" if name == SUM else name) for name, view in totals.items()}
    shares = {name: view for name, (view, _) in sums.items() if view}
    writes = (*whole.values(), *shares.values())
    arguments: Arguments = {
        **operand_arguments({**given, **flat}),
        **{f"{one.name}_grad_ptr": whole.get(one.name) for one in epilogue.operands},
        **{f"{one.name}_sums_ptr": shares.get(one.name) for one in epilogue.operands},
        "result_ptr": whole.get(SUM),
        "sums_ptr": shares.get(SUM),
        "batch": batch,
        "positions": positions,
        "steps": steps,
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "SUM": Type(sum_dtype(grad.dtype)),
        "INDEX": index_type(*{**given, **tiled}.values(), *writes, splits * steps * block_rows),
    }
    work = Work(sum(view.nbytes for view in (*{**given, **tiled}.values(), *writes)))
    launches.append(Launch(kernel_for(epilogue), splits * channel_blocks, arguments, writes, work))
    return Plan("epilogue_grad", (*launches, *(launch for _, finish in sums.values() for launch in finish)))


def _layout(given: Mapping[str, View]) -> View:
    """Of every whole gradient that the kernel writes."""
    grad = given[GRAD]
    return given.get(SAVED) or View.dense("result", grad.shape, grad.dtype, grad.channels_last)


def _as_rows(*views: View) -> list[View]:
    """Each as (batch, channels, positions). Where all allow it, positions join the batch, and no size is left."""
    flat = [view.merged(2) or view for view in views]
    rows = [view.swapped(0, 1).merged(1) for view in flat]
    if None in rows:
        return flat
    return [row.reshaped((*row.shape[::-1], 1), (*row.strides[::-1], 0)) for row in rows if row]
