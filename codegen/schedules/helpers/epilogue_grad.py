"""The launches that start a backward pass: through the epilogue, with its operands' sums."""

from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Type, Work
from convgen.codegen.planning.problem import ConvProblem, sum_dtype
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, power_of_two, strided
from convgen.codegen.schedules.helpers.copies import TILE, repack
from convgen.codegen.schedules.helpers.partials import bias_sums
from convgen.codegen.schedules.schedule import Schedule, relaying
from convgen.codegen.specs.epilogue import Activation


def with_bias_sum(inner: Schedule) -> Schedule:
    """A weight gradient that also owes the bias's, where its own kernel does not sum that on the way."""

    def plans(problem: ConvProblem, target: Target) -> Iterator[Plan]:
        bias_sum: tuple[Launch, ...] = ()
        if problem.pass_name == "grad_weight" and problem.extra:
            bias_sum = epilogue_grad(problem.y, None, None, problem.extra, target).launches
        for plan in inner.plans(problem, target):
            if bias_sum and not any(view.buffer == "extra" for launch in plan.launches for view in launch.writes):
                plan = replace(plan, launches=(*bias_sum, *plan.launches))
            yield plan

    return relaying(plans, inner.kernels)


def epilogue_grad_kernel(activation: Activation | None) -> Kernel:
    return Kernel.of("epilogue_grad", activation.name if activation else "bias", activation=activation)


def epilogue_grad(
    grad: View, saved: View | None, activation: Activation | None, bias: View | None, target: Target
) -> Plan:
    """Writes `grad_sum`, the gradient before the activation, if there is one, and the bias's into `bias`.

    `saved` is dense, and `grad_sum` lies like it.
    """
    launches = []
    if grad.merged(2) is None:
        grad, launch = repack(grad, SCRATCH + "grad")
        launches.append(launch)
    result = saved.renamed("grad_sum") if saved else None
    flat = _as_rows(*([grad, saved] if saved else [grad]))
    batch, channels, positions = flat[0].shape

    block_c = min(power_of_two(channels), 64 if flat[-1].channels_last else 4)
    block_rows = min(TILE // 2 // block_c, 512)
    blocks, channel_blocks = cdiv(batch * positions, block_rows), cdiv(channels, block_c)
    # A few steps take less time than a second launch to add up their sums.
    steps = blocks if bias and blocks <= 8 else cdiv(blocks, cdiv(8 * target.multiprocessors, channel_blocks))
    splits = cdiv(blocks, steps)
    sums, finish = bias_sums(splits, bias)
    arguments: Arguments = {
        **strided("grad", flat[0]),
        **(strided("saved", flat[1]) if saved else {}),
        "result_ptr": result,
        "sums_ptr": sums,
        "batch": batch,
        "positions": positions,
        "steps": steps,
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "SUM": Type(sum_dtype(grad.dtype)),
        "INDEX": index_type(grad, saved, sums, splits * steps * block_rows),
    }
    work = Work(sum(view.nbytes for view in (grad, saved, result, sums) if view))
    writes = tuple(view for view in (result, sums) if view)
    launches.append(Launch(epilogue_grad_kernel(activation), splits * channel_blocks, arguments, writes, work))
    return Plan("epilogue_grad", (*launches, *finish))


def _as_rows(*views: View) -> list[View]:
    """Each as (batch, channels, positions). Where all allow it, positions join the batch, and no size is left."""
    flat = [view.merged(2) or view for view in views]
    rows = [view.swapped(0, 1).merged(1) for view in flat]
    if None in rows:
        return flat
    return [row.reshaped((*row.shape[::-1], 1), (*row.strides[::-1], 0)) for row in rows if row]
