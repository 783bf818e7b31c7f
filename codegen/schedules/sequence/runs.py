"""The forward pass in one launch and all gradients in another, with a run of tokens in each lane's registers."""

from collections.abc import Iterator
from dataclasses import dataclass

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.emit.walk import label, walks
from convgen.codegen.planning.plan import SCRATCH, Launch, Plan, Type, Work
from convgen.codegen.planning.problem import Task
from convgen.codegen.planning.sequence import SequenceProblem
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import VECTOR_BYTES, View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.helpers import partials
from convgen.codegen.schedules.schedule import Schedule

_REGISTERS = 150  # per thread, for weights, sums and cells
_WIDE_LOAD = 8  # bytes
# Per multiprocessor, which holds three or four at once. A gradient has few, as each split writes a row of sums.
_PROGRAMS = {"forward": (16, 64), "grad_input": (3, 4, 12)}


def kernel_of(template: str, task: Task, **flags: bool) -> Kernel:
    words = (label(task.window, task.epilogue, task.prefix), *(name for name, is_set in flags.items() if is_set))
    context = {"axes": walks(task.window, False), "flip": task.window.flip, "epilogue": task.epilogue}
    return Kernel.of(template, *words, **context, **flags, carried=task.prefix)


def kernels(task: Task) -> Iterator[Kernel]:
    is_forward = task.pass_name == "forward"
    yield kernel_of("sequence" if is_forward else "sequence_grad", task, packed="sequence_ids" in task.sequence)
    yield from () if is_forward else (partials.REDUCE,)


def with_pieces(name: str, view: View | None, piece: int = 1) -> Arguments:
    """A tensor's arguments, if `piece` of its tokens are one access."""
    if view is None:
        return {f"{name}_ptr": None, f"{name.upper()}_UNIT": 1, **{f"{name}_stride_{axis}": 0 for axis in "ncw"}}
    sizes = {f"{name.upper()}_PIECE": piece, f"{name.upper()}_PIECE_BITS": piece.bit_length() - 1}
    return base.strided(name, view) | sizes


def layer_arguments(problem: SequenceProblem, *reaches: int | View) -> Arguments:
    """What all sequence kernels take."""
    index = base.index_type(*problem.views, *reaches)
    return {
        **base.operand_arguments(problem.named_operands),
        "batch": problem.y.shape[0],
        "length": problem.y.shape[2],
        "CHANNELS": problem.groups,
        "INDEX": index,
        "UNSIGNED": Type("u" + index.name),
        "SUM": Type(problem.sum_dtype),
    }


@dataclass(frozen=True)
class _Tile:
    run: int
    lanes: int  # of a thread
    warps: int
    across: bool  # whether lanes are channels. Else they are runs

    @property
    def block(self) -> int:
        return 32 * self.warps * self.lanes

    def piece(self, view: View) -> int:
        return min(VECTOR_BYTES // view.itemsize, self.run) if view.strides[2] == 1 else 1


def plans(problem: SequenceProblem, target: Target) -> Iterator[Plan]:
    tiles = list(_tiles(problem))
    for tile in [one for one in tiles if one.lanes * problem.itemsize >= _WIDE_LOAD and one.across] or tiles:
        block_c, block_runs = (tile.block, 1) if tile.across else (1, tile.block)
        (batch, channels, length), seen = problem.y.shape, set()
        blocks, channel_blocks = cdiv(batch * cdiv(length, tile.run), block_runs), cdiv(channels, block_c)
        for count in _PROGRAMS[problem.pass_name]:
            steps = cdiv(blocks, max(count * target.multiprocessors * 4 // tile.warps // channel_blocks, 1))
            steps = max(steps, min(blocks, _least_steps(problem, tile)))
            if steps not in seen:
                seen.add(steps)
                config = {"RUN": tile.run, "BLOCK_C": block_c, "BLOCK_RUNS": block_runs}
                launches = _launches(problem, tile, config, cdiv(blocks, steps), steps)
                yield Plan("sequence", launches, config | {"programs": count})


def _least_steps(problem: SequenceProblem, tile: _Tile) -> int:
    """A split's row of sums must stay small beside the tokens that it covers."""
    return cdiv(8 * problem.window.taps, tile.run) if problem.transposed and tile.across else 1


def _activations(problem: SequenceProblem) -> dict[str, View]:
    """By the kernels' names."""
    if problem.input:
        return {"x": problem.input, "y": problem.y, "result": problem.x}
    return {"x": problem.x, "y": problem.y}


def _tiles(problem: SequenceProblem) -> Iterator[_Tile]:
    """A run is no shorter than the prefix, so that only a row's first run reads that."""
    (batch, channels, length), views = problem.y.shape, _activations(problem).values()
    vector = VECTOR_BYTES // problem.itemsize
    across = any(view.channels_last for view in views) or batch * length < min(channels, 32) * vector
    least = max(power_of_two(problem.kept), 4, 0 if across else vector)
    # With ids or a prefix, Triton 3.6 spills at 16 tokens a lane, which save under 1% of the time.
    most = 8 if across and (problem.sequence_ids or problem.prefix) else 16
    for run in (one for one in (4, 8, 16) if least <= one <= max(least, min(most, power_of_two(length)))):
        if not across:
            warps = min(power_of_two(cdiv(batch * cdiv(length, run), 32)), 4)
            yield from [_Tile(run, 1, warps, False)] * (run == least or _registers(problem, run) <= _REGISTERS)
            continue
        widest = min(view.vector(1) if view.strides[2] == 1 or view.strides[1] else vector for view in views)
        fitting = [one for one in (8, 4, 2) if one <= widest and one * _registers(problem, run) <= _REGISTERS]
        if fitting or run == least or _registers(problem, run) <= _REGISTERS:
            lanes = next((one for one in fitting if 32 * one <= power_of_two(channels)), 1)
            warps = min((4, 2, 1), key=lambda count: cdiv(channels, 32 * count * lanes) * count)
            yield _Tile(run, lanes, warps, True)


def _cells(problem: SequenceProblem, run: int) -> int:
    """That a lane loads for a run."""
    return 2 * run + (3 if problem.epilogue.activation else 2) * problem.kept if problem.input else run + problem.kept


def _registers(problem: SequenceProblem, run: int) -> float:
    """For each lane. Cells wait as they were loaded, and a window's worth of them is widened."""
    held: float = (problem.window.taps + 1 + problem.kept + 2) * (2 if problem.input else 1)
    held += 2 * problem.kept * bool(problem.prefix) + (run / 2 if problem.extra_grad or problem.sequence_ids else 0)
    return held * (2 if problem.sum_dtype == "float64" else 1) + _cells(problem, run) * problem.itemsize / 4


def _launches(
    problem: SequenceProblem, tile: _Tile, config: dict[str, int], splits: int, steps: int
) -> tuple[Launch, ...]:
    (_, channels, length), ids, finish = problem.y.shape, problem.sequence_ids, []
    sums = total = problem.totals[0] if problem.input else None
    if total and splits > 1:
        sums = View.dense(SCRATCH + "sums", (splits, *total.shape), problem.sum_dtype)
        finish.append(partials.reduce(sums, total.reshaped((*total.shape, 1, 1), (1, 0, 0))))
    written = (*problem.results[: 1 + problem.with_extra], *filter(None, [sums]))
    ids = ids and ids.reshaped((ids.shape[0], 1, length), (ids.strides[0], 0, ids.strides[1]))
    arguments: Arguments = {
        **layer_arguments(problem, *written, splits * steps * config["BLOCK_RUNS"], length + 4 * tile.run),
        **with_pieces("weight", problem.weight.swapped(0, 1)),
        **with_pieces("ids", ids, tile.piece(ids) if ids and not tile.across else 1),
        **with_pieces("prefix", problem.prefix),
        **with_pieces("extra", problem.extra),
        **with_pieces("extra_grad", problem.extra_grad),
        **config,
        "sums_ptr": sums,
        "runs": cdiv(length, tile.run),
        "steps": steps,
        "BLOCK": tile.block,
        "RAGGED": length % tile.run > 0,
    }
    for name, view in _activations(problem).items():
        arguments |= with_pieces(name, view, tile.piece(view))
    programs = splits * cdiv(channels, config["BLOCK_C"])
    work = _work(problem, tile, programs * steps * tile.block, sums)
    main = Launch(next(kernels(problem.task)), programs, arguments, written, work, tile.warps, role="main")
    return main, *finish


def _work(problem: SequenceProblem, tile: _Tile, runs: int, sums: View | None) -> Work:
    taps, activates = problem.window.taps, bool(problem.epilogue.activation)
    activated = tile.run + problem.kept * bool(problem.input)
    products = taps * (2 * tile.run + activated * activates if problem.input else tile.run)
    others = 9 * activated * activates + 2 * _cells(problem, tile.run) + 50 / tile.lanes
    others += 2 * products / tile.lanes * bool(problem.sequence_ids)
    halves = problem.result.nbytes * (tile.run > tile.piece(problem.result) > 1)  # of sectors, in each of its stores
    return Work(
        nbytes=base.traffic(problem) + (sums.nbytes if sums else 0),
        flops=problem.flops,
        issued_flops=2 * runs * products,
        unit=problem.sum_dtype,
        issue=1 + others / products,
        fed_bytes=runs * _cells(problem, tile.run) * problem.itemsize,
        l2_bytes=problem.result.nbytes * (2 if problem.input else 1) + halves,
        once=40 + tile.lanes * (taps + 1) * (16 if problem.input else 6),
    )


_NEEDS = {"no state": lambda task: "state" not in task.sequence}
SCHEDULE = Schedule(plans, kernels, "sequence", family="sequence", reads_prefix=True, needs=_NEEDS)
