"""A result's totals: where tiles leave their shares of them, and the launches that merge those."""

import math
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, RowsOf, Type, Work
from convgen.codegen.planning.problem import Problem, Task
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type, power_of_two

_BLOCK_C, _BLOCK_TILES = 16, 64
_MOST_STEPS = 8  # of one program. More tiles than that are merged in two rounds
SUMS, MOMENTS = Kernel.of("merge", "sums", moments=False), Kernel.of("merge", "moments", moments=True)


def kernels(task: Task) -> list[Kernel]:
    return [MOMENTS if task.epilogue.moments else SUMS] * bool(task.epilogue.planes)


def tallied(problem: Problem, launch: Launch, tiles: int, tile_rows: int = 1) -> tuple[Launch, ...]:
    """The launch, with a place for the tallies of its `tiles`, and then their merging. A sample's tiles are neighbours.

    A sparse result has as many as each call's rows need, `tile_rows` in each.
    """
    epilogue, totals = problem.epilogue, problem.totals
    if not totals:
        return (launch,)
    samples = problem.result.shape[0] if epilogue.tallies_samples else 1
    shape = (samples, tiles // samples, epilogue.planes * problem.result.shape[1])
    tallies = View.dense(SCRATCH + "tallies", shape, problem.sum_dtype)
    work = replace(launch.work, nbytes=launch.work.nbytes + tallies.nbytes)
    arguments = {**launch.arguments, "tallies_ptr": tallies}
    first, *rest = merged(tallies, *totals)
    if problem.sparse:
        result, shares, block = problem.result.buffer, first.arguments["shares"], first.arguments["BLOCK_TILES"]
        assert isinstance(shares, int) and isinstance(block, int)
        counted = {"rows": RowsOf(result), "steps": RowsOf(result, tile_rows * shares * block)}
        first = replace(first, arguments={**first.arguments, **counted, "TILE_ROWS": tile_rows})
        launch = replace(launch, spans={**launch.spans, tallies.buffer: RowsOf(result, tile_rows, shape[2])})
    return (replace(launch, arguments=arguments, writes=(*launch.writes, tallies), work=work), first, *rest)


def merged(tallies: View, result: View, variance: View | None = None) -> tuple[Launch, ...]:
    """Over axis 1 of (samples, tiles, width). With a `variance`, they are moments, and `result` is the mean."""
    (samples, tiles, width), kernel = tallies.shape, MOMENTS if variance else SUMS
    if tiles <= _MOST_STEPS * _BLOCK_TILES:
        return (_launch(kernel, tallies, 1, result, variance),)
    shares = View.dense(
        f"{tallies.buffer}_merged", (samples, math.isqrt(tiles // _BLOCK_TILES) * 2, width), tallies.dtype
    )
    return _launch(kernel, tallies, shares.shape[1], shares, None), _launch(kernel, shares, 1, result, variance)


def _launch(kernel: Kernel, tallies: View, shares: int, result: View, variance: View | None) -> Launch:
    samples, tiles, width = tallies.shape
    channels = width // (3 if kernel == MOMENTS else 1)
    # Few tiles leave the threads to the channels.
    block_tiles = _BLOCK_TILES if tiles > 4 else 4
    block_c = min(_BLOCK_C * _BLOCK_TILES // block_tiles, power_of_two(channels))
    steps = cdiv(tiles, shares * block_tiles)
    arguments: Arguments = {
        "tallies_ptr": tallies,
        "result_ptr": result,
        "variance_ptr": variance,
        "rows": tiles,
        "shares": shares,
        "steps": steps,
        "TILE_ROWS": 1,
        "CHANNELS": channels,
        "BLOCK_TILES": block_tiles,
        "BLOCK_C": block_c,
        "SUM": Type(tallies.dtype),
        "INDEX": index_type(tallies.span + shares * steps * block_tiles * width),
    }
    writes = (result, variance) if variance else (result,)
    work = Work(tallies.nbytes + sum(view.nbytes for view in writes))
    return Launch(kernel, samples * shares * cdiv(channels, block_c), arguments, writes, work)
