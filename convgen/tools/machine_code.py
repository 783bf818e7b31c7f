"""Reads what an sm_90 kernel costs from its machine code. These are counts, never timings."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from convgen.codegen.planning.plan import Launch
from convgen.runtime.gpu import triton_internals

# Per clock, an H100's multiprocessor issues 4 warp instructions while its tensor cores do 4,096 16-bit FLOP.
_FLOP_PER_SLOT = 4096 // 4
_PRODUCTS = ("HGMMA", "QGMMA", "IGMMA", "HMMA", "QMMA", "IMMA", "DMMA")  # with a G, of four warps together
_LOADS = ("LDG", "LDGSTS", "UTMALDG")
_BYTES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}  # of a load; else 4
_LINE = re.compile(
    r"^\s*/\*(?P<address>[0-9a-f]+)\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;]*);", re.M
)


@dataclass(frozen=True)
class Instruction:
    address: int
    opcode: str
    operands: str
    guarded: bool  # by a predicate, so it may not run

    @property
    def family(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(frozen=True)
class Loop:
    instructions: int
    narrow_loads: int  # from global memory, of fewer than 8 bytes per thread
    copy: str  # how tiles arrive: tma, async or plain
    issue: float | None  # the share of instruction slots needed at tensor-core peak; None off the tensor cores
    warpgroups: bool  # whether the products are those of four warps together, which alone can reach the peak
    multiply_adds: float  # their share of the loop
    stores_by_tma: bool = False


def read(cubin: bytes) -> Loop:
    return measure(triton_internals.cuobjdump("-sass", cubin))


def parse(listing: str) -> list[Instruction]:
    lines = _LINE.finditer(listing)
    return [Instruction(int(m["address"], 16), m["opcode"], m["operands"].strip(), bool(m["guard"])) for m in lines]


def measure(listing: str) -> Loop:
    code = _reached(parse(listing))
    loop, families = _each_step(_hot_loop(code)), {line.family for line in code}
    slots = sum(map(_slots, loop))
    return Loop(
        instructions=len(loop),
        narrow_loads=sum(0 < _loaded(line) < 8 for line in loop),
        copy="tma" if "UTMALDG" in families else "async" if "LDGSTS" in families else "plain",
        issue=len(loop) / slots if slots else None,
        warpgroups=any(family.endswith("GMMA") for family in families),
        multiply_adds=sum(map(_is_multiply_add, loop)) / len(loop),
        stores_by_tma="UTMASTG" in families,
    )


def instructions(listing: str, launch: Launch) -> int:
    """The warp instructions of the whole launch. Both sides of a branch count, and a wait counts once.

    The compiler may unroll a loop, so its trips follow from the launch's work and from what one trip does of that.
    """
    code, work, warps = _reached(parse(listing)), launch.work, launch.programs * launch.warps
    code = code[: max((index + 1 for index, line in enumerate(code) if _ends(line)), default=len(code))]
    loop = _hot_loop(code)
    step = _each_step(loop)
    multiply_adds, loaded = sum(map(_is_multiply_add, step)), 32 * sum(map(_loaded, step))
    if flops := sum(map(_flops, step)) or 64 * multiply_adds * (multiply_adds > len(step) / 10):
        trips = work.issued_flops / flops
    else:
        trips = launch.fed_bytes / loaded if loaded else 0
    if loop[-1].family != "BRA" or trips < warps:  # it is unrolled whole, or most of its lanes are idle
        trips = warps
    return round(trips * len(step) + warps * (work.tiles * (len(loop) - len(step)) + len(code) - len(loop)))


def _ends(line: Instruction) -> bool:
    """A guarded exit may be a loop's way out."""
    return line.family == "EXIT" and not line.guarded


def _reached(code: Sequence[Instruction]) -> list[Instruction]:
    return [line for line in code if line.family != "NOP"]


def _hot_loop(code: Sequence[Instruction]) -> Sequence[Instruction]:
    """The shortest loop with a matrix product or, failing any product, with a load. Unrolled, all that spans them."""
    products = [index for index, line in enumerate(code) if line.family in _PRODUCTS]
    loops = []
    for end, start in _jumps(code):
        families = {inner.family for inner in code[start : end + 1]}
        # The slow path of a barrier's wait lies after the exit and jumps back, without being a loop.
        if not any(map(_ends, code[start : end + 1])) and families.intersection(_PRODUCTS if products else _LOADS):
            loops.append(code[start : end + 1])
    return min(loops, key=len) if loops else code[products[0] : products[-1] + 1] if products else code


def _each_step(loop: Sequence[Instruction]) -> Sequence[Instruction]:
    """A persistent loop jumps over the start and the end of a tile in all of that tile's other steps."""
    if not any(line.family == "UTMASTG" for line in loop):
        return loop
    spans = (range(start + 1, end) for start, end in _jumps(loop))
    seldom = [span for span in spans if not any(loop[index].family in (*_PRODUCTS, *_LOADS[2:]) for index in span)]
    return [line for index, line in enumerate(loop) if not any(index in span for span in seldom)]


def _jumps(code: Sequence[Instruction]) -> Iterator[tuple[int, int]]:
    """From which index to which, for those that stay within it."""
    place = {line.address: index for index, line in enumerate(code)}
    for index, line in enumerate(code):
        if line.family == "BRA" and (goal := re.search(r"0x\w+", line.operands)) and int(goal[0], 16) in place:
            yield index, place[int(goal[0], 16)]


def _is_multiply_add(line: Instruction) -> bool:
    """HFMA2.MMA is the assembler's way to load a constant."""
    return line.family in ("FFMA", "DFMA", "HFMA2") and "MMA" not in line.opcode


def _loaded(line: Instruction) -> int:
    """The bytes that one thread loads from global memory."""
    if line.family not in ("LDG", "LDGSTS"):
        return 0
    return next((_BYTES[part] for part in line.opcode.split(".") if part in _BYTES), 4)


def _flops(line: Instruction) -> float:
    """Of one warp's share of this product."""
    if line.family not in _PRODUCTS:
        return 0
    shape = line.opcode.split(".")[1]
    sides = shape.split("x") if "x" in shape else re.findall(r"^(16|8)(8)(\d+)$", shape)[0]  # as in 16816
    return 2 * math.prod(map(int, sides)) / (4 if line.family.endswith("GMMA") else 1)


def _slots(line: Instruction) -> float:
    """Instruction slots that pass while the tensor cores, at peak, do one warp's share of this product."""
    rate = 0.5 if "TF32" in line.opcode else 2 if line.family[0] in "QI" else 1
    return _flops(line) / (_FLOP_PER_SLOT * rate) * (line.family != "DMMA")
