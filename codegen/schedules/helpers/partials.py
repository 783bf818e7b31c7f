"""Launches that add up the partial sums of a weight's or a bias's gradient."""

import math

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Launch, Work
from convgen.codegen.planning.problem import sum_dtype
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, index_type
from convgen.codegen.schedules.helpers.copies import Embedding

REDUCE = Kernel.of("reduce")
_AS_IT_IS = Embedding()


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
