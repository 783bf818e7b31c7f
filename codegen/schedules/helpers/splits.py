"""A weight gradient has few results and a long sum, so the sum is split between programs and reduced afterwards."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convgen.codegen.planning.plan import Launch, Work
from convgen.codegen.planning.problem import ConvProblem
from convgen.codegen.planning.target import Target
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import cdiv
from convgen.codegen.schedules.helpers import partials
from convgen.codegen.specs.sizes import at_least
from convgen.codegen.specs.values import DTYPES

_SUMS_FLOOR = 32 * 2**20  # bytes of partial sums that any problem may have


@dataclass(frozen=True)
class Split:
    waves: int  # programs per multiprocessor that were aimed at
    count: int
    steps: int  # of each split
    sums: View  # where the main launch writes
    finish: tuple[Launch, ...]

    def work(self, problem: ConvProblem, issued_flops: int, issue: float, fed_bytes: int, **more: Any) -> Work:
        """Of a main launch that is a matrix product."""
        return Work(
            nbytes=problem.x.nbytes + problem.y.nbytes + self.sums.nbytes,
            flops=problem.flops,
            issued_flops=issued_flops,
            unit=problem.matrix_unit,
            trips=self.steps,
            issue=issue,
            fed_bytes=fed_bytes,
            **more,
        )


def splits(problem: ConvProblem, target: Target, tiles: int, steps: int, waves: tuple[int, ...]) -> Iterator[Split]:
    """Ways to share `steps` so that `tiles` programs per split fill whole waves."""
    weight = problem.weight
    block_bytes = weight.span * DTYPES[problem.sum_dtype]
    most = at_least(at_least((problem.x.nbytes + problem.y.nbytes) // 4, _SUMS_FLOOR) // block_bytes, 1)
    seen = set()
    for wave_count in waves:
        each = cdiv(steps, min(max(wave_count * target.multiprocessors // tiles, 1), most))
        count = cdiv(steps, each)
        if count in seen:
            continue
        seen.add(count)
        if count == 1 and weight == View.dense("weight", weight.shape, weight.dtype, channels_last=True):
            yield Split(wave_count, 1, each, weight, ())
        else:
            sums = partials.partial_sums(count, weight.shape, problem.dtype)
            yield Split(wave_count, count, each, sums, (partials.reduce(sums, weight),))
