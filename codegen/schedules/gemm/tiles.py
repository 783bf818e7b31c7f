"""The tiles of a matrix product that suit a target, and the boxes of positions that fill them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from convgen.codegen.planning.cost import RESIDENT_WARPS
from convgen.codegen.planning.plan import Config
from convgen.codegen.planning.problem import ConvProblem
from convgen.codegen.planning.target import TENSOR_UNITS, Target
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two, prologue_tiles

# (rows, columns, warps). No thread holds more than 128 sums, which leaves it registers for addresses.
_ON_TENSOR_CORES = (
    *((128, 256, 8), (256, 128, 8), (128, 128, 4), (128, 128, 8)),
    *((64, 256, 4), (256, 64, 4), (256, 64, 8), (128, 64, 4)),
    *((64, 128, 4), (64, 64, 4), (256, 32, 4), (128, 32, 4), (64, 32, 4), (256, 16, 4), (128, 16, 4), (64, 16, 4)),
)
_IN_THIRDS = ((128, 128, 8), (256, 64, 8), (128, 64, 4), (256, 32, 4), (128, 32, 4))
_OFF_TENSOR_CORES = ((128, 64, 8), (64, 64, 4), (128, 32, 4), (64, 32, 4), (128, 16, 4), (64, 16, 4), (32, 32, 4))
_REGISTERS = 180  # of a thread's 255, for sums and addresses


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    thirds: bool = False  # it has half as many columns again, with sums of their own

    @property
    def columns(self) -> int:
        return self.n * 3 // 2 if self.thirds else self.n

    @property
    def config(self) -> Config:
        sides = {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}
        return sides | {"warps": self.warps, "stages": self.stages} | ({"thirds": 1} if self.thirds else {})

    @property
    def arguments(self) -> Arguments:
        return {"BLOCK_M": self.m, "BLOCK_N": self.n, "BLOCK_K": self.k}

    @property
    def flops(self) -> int:
        return 2 * self.m * self.columns * self.k

    @property
    def sums(self) -> float:
        """Of each thread."""
        return self.m * self.columns / (32 * self.warps)

    def loads(self, side: int, vector: int) -> float:
        """Per thread and step, for the operand with `side` rows or columns."""
        return max(side * self.k / (32 * self.warps * vector), 1)

    def issue(self, unit: str, instructions: float) -> float:
        """The issue load of a step that takes a warp `instructions` besides its arithmetic."""
        if unit in TENSOR_UNITS:
            slots = self.flops / self.warps / (1024 * TENSOR_UNITS[unit])
            # Warpgroups multiply 64 rows at a time, 32 bytes deep.
            products = max(self.m / 16 / self.warps, 1) * self.k / (16 * TENSOR_UNITS[unit]) * (1 + self.thirds)
            return (instructions + 3 * products) / slots
        multiply_adds = self.flops / 2 / (32 * self.warps)
        return 1 + (instructions + multiply_adds * 8 / min(self.m, self.n)) / multiply_adds


def tiles(
    problem: ConvProblem, target: Target, m: int, n: int, k: int, vectors: tuple[int, int] | None, thirds: bool = False
) -> Iterator[Tile]:
    """For an (m, k) by (k, n) product. `vectors` gives each operand's elements per load, unless TMA brings them.

    With `thirds`, also those that fill at three times a power of two.
    """
    tensor_cores = problem.matrix_unit in TENSOR_UNITS
    yield from _tiles(problem, target, m, n, k, vectors, _ON_TENSOR_CORES if tensor_cores else _OFF_TENSOR_CORES)
    if thirds and tensor_cores:
        filled = [shape for shape in _IN_THIRDS if n % (shape[1] * 3 // 2) == 0 and n % (2 * shape[1])]
        yield from _tiles(problem, target, m, n, k, vectors, filled, thirds=True)


def _tiles(
    problem: ConvProblem,
    target: Target,
    m: int,
    n: int,
    k: int,
    vectors: tuple[int, int] | None,
    shapes: Iterable[tuple[int, int, int]],
    thirds: bool = False,
) -> Iterator[Tile]:
    itemsize, tensor_cores = problem.itemsize, problem.matrix_unit in TENSOR_UNITS
    for rows, columns, warps in shapes:
        if target.only_tile not in (None, (rows, columns)):
            continue
        if rows > max(power_of_two(m), 64) or columns > max(power_of_two(n), 16):
            continue
        if itemsize == 8 and rows * columns > 1024 * warps:
            continue
        if rows * (columns + columns // 2 * thirds) * copies_of_sums(problem) > 128 * 32 * warps:
            continue
        if problem.prologue and rows > 64 and rows * columns > 2048 * warps:
            continue  # its sums are transposed, and finishing so many rows of each column would spill
        # A step is a cache line deep. Small tiles go twice as deep, to spread the loop's fixed instructions.
        line = (256 if rows + columns <= 160 and vectors else 128) // itemsize
        depth = max(min(line if tensor_cores else 16, power_of_two(k)), least_depth(itemsize))
        room = (target.shared_bytes - 4096) // (1 if target.amd else RESIDENT_WARPS // warps)
        least, most = (2, 2) if target.amd else (3, 4 if tensor_cores else 3)
        while depth >= least_depth(itemsize):
            # A prologue's value has a place of its own in shared memory, and its operands one in each stage.
            entered, loaded = rows * depth * bool(problem.prologue), prologue_tiles(problem)
            stage = (rows + columns + columns // 2 * thirds) * depth * itemsize + entered * loaded * max(itemsize, 4)
            tile = Tile(rows, columns, depth, warps, min((room - entered * itemsize) // stage, most), thirds)
            held = entered * (1.5 + 2 * loaded) / (32 * warps) + tile.sums * (copies_of_sums(problem) - 1)
            if tile.stages >= least and (vectors is None or _fits_registers(tile, vectors, itemsize, held)):
                yield tile
                if depth * itemsize <= 128:
                    break
            depth //= 2


def least_depth(itemsize: int) -> int:
    """Of a product that Triton takes."""
    return 32 if itemsize == 1 else 16


def copies_of_sums(problem: ConvProblem) -> int:
    """FP8 products have sums of their own in each step, which are then added in float32."""
    return 2 if problem.dtype == "float8_e4m3fn" else 1


def _fits_registers(tile: Tile, vectors: tuple[int, int], itemsize: int, held: float) -> bool:
    """Each load keeps an address in registers, and one of under four bytes passes through them as well."""
    sides = zip((tile.m, tile.columns), vectors, strict=True)
    addresses = sum(tile.loads(side, vector) * (3 if vector * itemsize >= 4 else 4) for side, vector in sides)
    return held + addresses + tile.sums * (2 if itemsize == 8 else 1) <= _REGISTERS


@lru_cache(maxsize=4096)
def box(sizes: tuple[int, ...], cells: int, exact: bool = False, rows: bool = False) -> tuple[int, ...]:
    """Powers of two, one per size and `cells` in all, that tile `sizes` with little overhang.

    The first size is the batch. With `exact`, only it may be overhung. With `rows`, memory is contiguous along the
    last axis, so the box takes a whole cache line of it first.
    """

    def waste(shape: tuple[int, ...]) -> float:
        return math.prod(cdiv(size, side) * side / size for size, side in zip(sizes, shape, strict=True))

    # Doubling a side never lowers what the next doubling of it costs by much, so a greedy choice is near the best.
    # Inner axes win near-ties: their cells are neighbours in memory, and the box then stays put as sizes change.
    shape = (*(1,) * (len(sizes) - 1), min(power_of_two(sizes[-1]), 32, cells) if rows else 1)
    while math.prod(shape) < cells:
        grown = [
            (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :])
            for axis in reversed(range(len(sizes)))
            if not (exact and axis and sizes[axis] % (2 * shape[axis]))
        ]
        least = min(map(waste, grown))
        shape = next(option for option in grown if waste(option) <= least * 1.02)
    return shape


def summed_box(sizes: tuple[int, ...], cells: int, exact: bool = False, rows: bool = False) -> tuple[int, ...]:
    """A box to sum over. If it is a line along one axis, all of a thread's loads share their masks on the others."""
    shape = box(sizes, cells, exact, rows)
    along_batch = not rows and shape[-1] < cells and sizes[0] % cells == 0
    return (cells, *(1,) * len(sizes[1:])) if along_batch else shape


def box_counts(sizes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(cdiv, sizes, shape))
