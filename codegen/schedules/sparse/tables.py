"""What the sparse schedules share. Their plans serve any count of rows that their indices reach."""

from collections.abc import Iterator
from dataclasses import replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import Launch, RowsOf, Type
from convgen.codegen.planning.sparse import TILE, SparseConvProblem, SparseProblem, capacity
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules import base
from convgen.codegen.schedules.base import Arguments, cdiv
from convgen.codegen.schedules.helpers import tallies
from convgen.codegen.schedules.helpers.splits import Split, splits
from convgen.codegen.specs.epilogue import Epilogue


def epilogue_kernel(template: str, epilogue: Epilogue) -> Kernel:
    return Kernel.of(template, *epilogue.words, epilogue=epilogue)


def over_rows(problem: SparseProblem, launch: Launch, block_m: int, each: int) -> tuple[Launch, ...]:
    """With `each` programs for every `block_m` rows of the result, and then the merging of any totals."""
    blocks = cdiv(capacity(problem.result.shape[0]), block_m)
    sized = replace(launch, programs=blocks * each, grid=RowsOf(problem.result.buffer, block_m, each))
    return tallies.tallied(problem, sized, blocks, block_m)


def tile_arguments(problem: SparseProblem) -> Arguments:
    """For a kernel that writes rows of the result, which it calls y."""
    tiles, taps = cdiv(problem.result.shape[0], TILE), problem.taps
    tables = {"targets": (tiles, TILE), "neighbours": (tiles, taps, TILE), "taps": (tiles, taps), "counts": (tiles,)}
    ends: Arguments = {"x_ptr": problem.source, "y_ptr": problem.result, "rows": RowsOf(problem.result.buffer)}
    return common(problem, tables) | ends | {"TILE": TILE}


def product_arguments(problem: SparseConvProblem) -> Arguments:
    """With IN and OUT as the channels that the kernel reads and writes."""
    return {
        **tile_arguments(problem),
        **base.weight_arguments(problem),
        "W_STRIDE_GROUP": problem.out_per_group * problem.weight.strides[0],
        "W_STRIDE_TAP": problem.weight.strides[2],
        "GROUPS": problem.groups,
        "IN": problem.source.shape[1] // problem.groups,
        "OUT": problem.result.shape[1] // problem.groups,
        **base.epilogue_arguments(problem),
    }


def pair_splits(
    problem: SparseConvProblem, target: Target, blocks: int, block: int
) -> Iterator[tuple[Split, Arguments]]:
    """For a weight gradient with `blocks` programs per split, which take `block` pairs in a step."""
    tables = {"pairs": (problem.taps, 2, problem.y.shape[0]), "counts": (problem.taps,)}
    channels = {"GROUPS": problem.groups, "IN": problem.in_per_group, "OUT": problem.out_per_group}
    # Most taps have far fewer pairs than y has rows, and their later splits end at once.
    for split in splits(problem, target, blocks, cdiv(capacity(problem.y.shape[0]), block), waves=(4, 12)):
        ends: Arguments = {"x_ptr": problem.x, "y_ptr": problem.y, "sums_ptr": split.sums}
        counted = {"rows": RowsOf("y"), "steps": RowsOf("y", split.count * block)}
        yield split, {**common(problem, tables, split.sums), **channels, **ends, **counted}


def common(problem: SparseProblem, tables: dict[str, tuple[int, ...]], *others: View) -> Arguments:
    features = (capacity(view.shape[0]) * max(view.shape[1], 2) for view in (problem.x, problem.y))
    return {
        **{f"{name}_ptr": View.dense(name, shape, "int32") for name, shape in tables.items()},
        "TAPS": problem.taps,
        "INDEX": base.index_type(*features, *problem.views, *others),
        "SUM": Type(problem.sum_dtype),
        "PRECISION": "tf32" if problem.tf32 else "ieee",
    }
