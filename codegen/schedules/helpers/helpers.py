"""The launches around a main one: repacking, reducing, folding a padding mode, the epilogue's gradient."""

import math
from dataclasses import dataclass

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import axis_names
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Type, Work
from convgen.codegen.planning.problem import sum_dtype
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, per_axis, power_of_two, strided
from convgen.codegen.specs.epilogue import Activation
from convgen.codegen.specs.padding import Pair

TILE = 4096  # elements per program
REDUCE, SPREAD = Kernel.of("reduce"), Kernel.of("spread")


@dataclass(frozen=True)
class _Named:
    """An axis for a kernel that has no window."""

    name: str
    mode: str = "zeros"


@dataclass(frozen=True)
class Embedding:
    """How a weight lies in the wider one of a restated problem."""

    merge: int = 1  # groups on the diagonal of one
    group_out: int = 1  # output channels of each of them
    lead: int = 0  # taps of zeros before the weight's own on the last axis
    trail: int = 0  # and after them

    def wide_shape(self, weight: View) -> tuple[int, ...]:
        out, per_group, *taps = weight.shape
        return (out, self.merge * per_group, *taps[:-1], self.lead + taps[-1] + self.trail)

    def constants(self, weight: View) -> dict[str, int]:
        flat, row = weight.merged(2), weight.shape[-1]
        assert flat is not None
        names = ("OUT", "IN", "TAPS", "STRIDE_OUT", "STRIDE_IN", "STRIDE_TAP")
        own = dict(zip(names, flat.shape + flat.strides, strict=True))
        wide = {"ROW": row, "WIDE_ROW": self.lead + row + self.trail, "LEAD": self.lead}
        return own | wide | {"GROUP_OUT": self.group_out, "MERGE": self.merge}


_AS_IT_IS = Embedding()


def repack_kernel(dims: int) -> Kernel:
    return Kernel.of("repack", f"{dims}d", axes=tuple(map(_Named, axis_names(dims))))


def repack(view: View, buffer: str, dtype: str | None = None) -> tuple[View, Launch]:
    """A dense copy of `view` in `buffer`, with axis 1 innermost."""
    packed = View.dense(buffer, view.shape, dtype or view.dtype, channels_last=True)
    source = view.merged(2) or view
    batch, channels, *sizes = source.shape
    rows = batch * math.prod(sizes)
    block_c = min(power_of_two(channels), 64)
    block_rows = min(TILE // block_c, 512) // (2 if view.itemsize > 2 else 1)
    if channels % 2 and sizes[-1] % 2:  # each element then has an address of its own at both ends, and they would spill
        block_rows //= 2
    arguments: Arguments = {
        "x_ptr": source,
        "y_ptr": packed,
        "batch": batch,
        "x_stride_n": source.strides[0],
        "x_stride_c": source.strides[1],
        **per_axis("x_stride_{}", source.strides[2:]),
        **per_axis("size_{}", sizes),
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "INDEX": index_type(view, packed),
    }
    programs = cdiv(rows, block_rows) * cdiv(channels, block_c)
    return packed, Launch(repack_kernel(len(sizes)), programs, arguments, (packed,), Work(view.nbytes + packed.nbytes))


def partial_sums(splits: int, shape: tuple[int, ...], dtype: str) -> View:
    return View.dense(SCRATCH + "sums", (splits, math.prod(shape)), sum_dtype(dtype))


def reduce(sums: View, result: View, embedding: Embedding = _AS_IT_IS) -> Launch:
    """Adds the rows of `sums`, each dense as (out, tap, in), into the dense `result` of (out, in, *taps)."""
    splits, count = sums.shape[0], math.prod(result.shape)
    # Many splits of few elements need their parallelism from the splits.
    block_splits = 1 if splits == 1 else 4 if count > 2**15 else 32
    block = 2048 // max(block_splits, 2)
    arguments: Arguments = {
        "sums_ptr": sums,
        "result_ptr": result,
        "splits": splits,
        **embedding.constants(result),
        "BLOCK_SPLITS": block_splits,
        "BLOCK": block,
        "INDEX": index_type(sums, result),
    }
    return Launch(
        REDUCE, cdiv(count, block), arguments, (result,), Work(sums.nbytes // embedding.merge + result.nbytes)
    )


def bias_sums(splits: int, bias: View | None) -> tuple[View | None, tuple[Launch, ...]]:
    """Where `splits` programs put their shares of a bias's gradient, and what then adds them up."""
    if bias is None or splits == 1:
        return bias, ()
    sums = partial_sums(splits, bias.shape, bias.dtype).renamed(SCRATCH + "bias_sums")
    return sums, (reduce(sums, bias.reshaped((*bias.shape, 1, 1), (1, 0, 0))),)


def spread(weight: View, result: View, embedding: Embedding) -> Launch:
    arguments: Arguments = {
        "weight_ptr": weight,
        "result_ptr": result,
        **embedding.constants(weight),
        "BLOCK": 1024,
        "INDEX": index_type(weight, result),
    }
    return Launch(SPREAD, cdiv(result.span, 1024), arguments, (result,), Work(weight.nbytes + result.nbytes))


def fold_kernel(modes: tuple[str, ...]) -> Kernel:
    axes = tuple(map(_Named, axis_names(len(modes)), modes))
    return Kernel.of("fold", f"{len(modes)}d", *sorted(set(modes) - {"zeros"}), axes=axes)


def fold(padded: View, result: View, modes: tuple[str, ...], pads: tuple[Pair, ...]) -> Launch:
    batch, channels, *sizes = result.shape
    rows = batch * math.prod(sizes)
    block_c = min(power_of_two(channels), 128 if result.channels_last else 8)
    block_rows = min(TILE // 2 // block_c, 256)
    arguments: Arguments = {
        **strided("x", padded),
        **strided("y", result),
        **per_axis("size_{}", sizes),
        **per_axis("before_{}", (before for before, _ in pads)),
        **per_axis("after_{}", (after for _, after in pads)),
        "row_count": rows,
        "CHANNELS": channels,
        "BLOCK_ROWS": block_rows,
        "BLOCK_C": block_c,
        "SUM": Type(sum_dtype(result.dtype)),
        "INDEX": index_type(padded, result, 3 * max(padded.shape[2:])),
    }
    programs = cdiv(rows, block_rows) * cdiv(channels, block_c)
    return Launch(fold_kernel(modes), programs, arguments, (result,), Work(padded.nbytes + result.nbytes))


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
