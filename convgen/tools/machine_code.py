"""Reads what an sm_90 kernel's hot loop costs from its machine code. These are counts, never timings."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from convgen.runtime.gpu import triton_internals

# Per clock, an H100's multiprocessor issues 4 warp instructions while its tensor cores do 4,096 16-bit FLOP.
_FLOP_PER_SLOT = 4096 // 4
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


def read(cubin: bytes) -> Loop:
    return measure(triton_internals.cuobjdump("-sass", cubin))


def parse(listing: str) -> list[Instruction]:
    lines = _LINE.finditer(listing)
    return [Instruction(int(m["address"], 16), m["opcode"], m["operands"].strip(), bool(m["guard"])) for m in lines]


def measure(listing: str) -> Loop:
    code = [line for line in parse(listing) if line.family != "NOP"]
    loop, families = _hot_loop(code), {line.family for line in code}
    slots = sum(map(_slots, loop))
    loads = [line.opcode.split(".") for line in loop if line.family in ("LDG", "LDGSTS")]
    return Loop(
        instructions=len(loop),
        narrow_loads=sum(not {"64", "128"} & set(parts) for parts in loads),
        copy="tma" if "UTMALDG" in families else "async" if "LDGSTS" in families else "plain",
        issue=len(loop) / slots if slots else None,
        warpgroups="HGMMA" in families,
        # HFMA2.MMA is the assembler's way to load a constant.
        multiply_adds=sum(line.family in ("FFMA", "HFMA2") and "MMA" not in line.opcode for line in loop) / len(loop),
    )


def _hot_loop(code: Sequence[Instruction]) -> Sequence[Instruction]:
    """The shortest loop with a matrix product or, failing any product, with a load. Unrolled, all that spans them."""
    products = [index for index, line in enumerate(code) if line.family in ("HGMMA", "HMMA")]
    marks = ("HGMMA", "HMMA") if products else ("LDG", "LDGSTS", "UTMALDG")
    place = {line.address: index for index, line in enumerate(code)}
    loops = []
    for end, line in enumerate(code):
        if line.family == "BRA" and (goal := re.search(r"0x\w+", line.operands)):
            body = code[place.get(int(goal[0], 16), end) : end + 1]
            families = {inner.family for inner in body}
            # The slow path of a barrier's wait lies after the exit and jumps back, without being a loop.
            if "EXIT" not in families and families.intersection(marks):
                loops.append(body)
    return min(loops, key=len) if loops else code[products[0] : products[-1] + 1] if products else code


def _slots(line: Instruction) -> float:
    """Instruction slots that pass while the tensor cores, at peak, do one warp's share of this product."""
    if line.family not in ("HGMMA", "HMMA"):
        return 0
    shape = line.opcode.split(".")[1]
    if line.family == "HGMMA":
        volume = math.prod(map(int, shape.split("x"))) / 4
    else:  # as in 16816
        volume = 16 * 8 * int(shape.removeprefix("168"))
    return 2 * volume / _FLOP_PER_SLOT * (2 if "TF32" in line.opcode else 1)
