"""The launches that start a backward pass: through the epilogue, with its operands' sums.

The kernel computes every gradient, and stores those that it gets a pointer for. `emit/gradient.py` names the pointers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from convgen.codegen.emit.gradient import Gradient
from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, RowsOf, Type, Work
from convgen.codegen.planning.problem import ConvProblem, sum_dtype
from convgen.codegen.planning.sparse import capacity
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, operand_arguments, power_of_two
from convgen.codegen.schedules.helpers import tallies
from convgen.codegen.schedules.helpers.copies import TILE, repack
from convgen.codegen.schedules.helpers.partials import reduce
from convgen.codegen.schedules.schedule import Schedule, relaying
from convgen.codegen.specs.epilogue import SAVED, SUM, Epilogue, Operand
from convgen.codegen.specs.pointwise import GRAD
from convgen.codegen.specs.prologue import Prologue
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
    own = replace(epilogue, bias=False, residual=False)
    words = ["prologue"] * isinstance(own, Prologue) + (own.words or ["bias"])
    words += ["frozen"] * bool(own.formula and own.formula.frozen)
    is_activation = own == Epilogue(activation=own.activation)  # packages of 0.1.0 name those by this context
    return Kernel.of(
        "epilogue_grad", *words, **({"activation": own.activation} if is_activation else {"epilogue": own})
    )


def kernels_for(epilogue: Epilogue) -> Iterator[Kernel]:
    for one in dict.fromkeys((epilogue, epilogue.without_moments)):  # a program may not use the moments' gradients
        yield from map(kernel_for, dict.fromkeys((one, one.training(()))))
    if Gradient(epilogue).by_sample:
        yield tallies.SUMS


def results(epilogue: Epilogue, given: Mapping[str, View], wanted: Mapping[str, str]) -> dict[str, View]:
    """Where the gradients go. `wanted` names the sum and some operands, each with its type.

    `given` has `GRAD`, and what else the derivative reads. Equal gradients share a buffer, which may be `GRAD`.
    """
    derivative, grad = epilogue.derivative, given[GRAD]
    like = _layout(given)
    shared: dict[tuple[str, str], View] = {}
    found = {}
    for name, dtype in sorted(wanted.items(), key=lambda pair: (pair[0] != SUM, -DTYPES[pair[1]])):
        source, one = derivative.source(name), Operand(SUM) if name == SUM else epilogue.operand(name)
        if one.is_summed:
            view = View.dense(f"total_{one.per}_{source}", one.shape(grad.shape), dtype)
        elif derivative.gradients[name] == GRAD and not (name == SUM and Gradient(epilogue).changes):
            found[name] = grad
            continue
        else:
            view = replace(like, buffer=f"grad_{source}", dtype=dtype)
        found[name] = shared.setdefault((source, one.per if one.is_summed else "cell"), view)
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
    block_rows, splits = first.arguments["BLOCK_ROWS"], first.arguments["parts"]
    assert isinstance(block_rows, int) and isinstance(splits, int)
    counted = {"batch": RowsOf(GRAD), "steps": RowsOf(GRAD, splits * block_rows)}
    return replace(plan, launches=(replace(first, arguments={**first.arguments, **counted}), *rest))


def _plan(epilogue: Epilogue, given: Mapping[str, View], written: Mapping[str, View], target: Target) -> Plan:
    source, grad, by_sample = epilogue.derivative.source, given[GRAD], Gradient(epilogue).by_sample
    totals = {view: source(name) for name, view in written.items() if name != SUM and epilogue.operand(name).is_summed}
    whole = {source(name): view for name, view in written.items() if view not in (*totals, grad)}
    # The tensors that it reads in tiles need their positions on one axis.
    launches, tiled = [], {name: view for name, view in given.items() if len(view.shape) > 1}
    for name, view in tiled.items():
        if view.merged(2) is None:
            tiled[name], launch = repack(view, SCRATCH + name)
            launches.append(launch)
    laid_out = {} if SAVED in given or epilogue.only_adds else {"result": _layout(given)}
    flat = dict(zip(tiled | laid_out, _as_rows(*(tiled | laid_out).values(), joined=not by_sample), strict=True))
    batch, channels, positions = flat[GRAD].shape

    block_c = min(power_of_two(channels), 64 if flat.get(SAVED, flat[GRAD]).channels_last else 4)
    block_rows = min(TILE // 2 // block_c, 512)
    samples = batch if by_sample else 1  # that have programs of their own
    blocks, channel_blocks = cdiv(batch * positions // samples, block_rows), cdiv(channels, block_c)
    # A few steps take less time than a second launch to add up their sums.
    steps = (
        blocks if totals and blocks <= 8 else cdiv(blocks, cdiv(8 * target.multiprocessors, channel_blocks * samples))
    )
    splits = samples * cdiv(blocks, steps)
    shares, finish = _sums(totals, samples, splits, sum_dtype(written.get(SUM, grad).dtype))
    writes = (*whole.values(), *shares.values())
    arguments: Arguments = {
        **operand_arguments({**given, **flat}),
        **{f"{one.name}_grad_ptr": whole.get(one.name) for one in epilogue.operands},
        **{f"{one.name}_sums_ptr": shares.get(one.name) for one in epilogue.operands},
        "result_ptr": whole.get(SUM),
        "sums_ptr": shares.get(SUM),
        "batch": batch,
        "positions": positions,
        "parts": splits // samples,
        "steps": steps,
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "SUM": Type(sum_dtype(written.get(SUM, grad).dtype)),
        "INDEX": index_type(*{**given, **tiled}.values(), *writes, splits * steps * block_rows),
    }
    work = Work(sum(view.nbytes for view in (*{**given, **tiled}.values(), *writes)))
    launches.append(Launch(kernel_for(epilogue), splits * channel_blocks, arguments, writes, work))
    return Plan("epilogue_grad", (*launches, *finish))


def _sums(totals: Mapping[View, str], samples: int, splits: int, dtype: str) -> tuple[dict[str, View], list[Launch]]:
    """Where programs put their shares of each source's gradient, and what adds those up to the `totals`."""
    shares, finish = {}, list[Launch]()
    for total, source in totals.items():
        channels, parts = total.shape[len(total.shape) > 1], splits // (samples if len(total.shape) > 1 else 1)
        if parts == 1 and list(totals.values()).count(source) == 1:
            shares[source] = total
            continue
        shares[source] = own = View.dense(
            f"{SCRATCH}{'bias' if source == SUM else source}_sums", (splits, channels), dtype
        )
        if len(total.shape) > 1:
            finish += tallies.merged(View.dense(own.buffer, (samples, parts, channels), dtype), total)
        else:
            finish.append(reduce(own, total.reshaped((channels, 1, 1), (1, 0, 0))))
    return shares, finish


def _layout(given: Mapping[str, View]) -> View:
    """Of every whole gradient that the kernel writes."""
    grad = given[GRAD]
    return given.get(SAVED) or View.dense("result", grad.shape, grad.dtype, grad.channels_last)


def _as_rows(*views: View, joined: bool) -> list[View]:
    """Each as (batch, channels, positions). If `joined` and all allow it, positions join the batch."""
    flat = [view.merged(2) or view for view in views]
    rows = [view.swapped(0, 1).merged(1) for view in flat]
    if None in rows or not joined:
        return flat
    return [row.reshaped((*row.shape[::-1], 1), (*row.strides[::-1], 0)) for row in rows if row]
