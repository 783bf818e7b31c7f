"""Finds sm_90 instructions that overwrite a register while a warpgroup product (wgmma) may still be using it.

Such a product runs in the background, and owns its registers until a wait covers it. The hardware does not enforce
that, so a violation gives wrong values or right ones by timing. Only the machine code shows it for certain.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from convgen.runtime.gpu import triton_internals
from convgen.tools.machine_code import Instruction, parse

# For each register in use, how many groups of products were committed since the last product that uses it began.
Busy = Mapping[int, int]

_LEFT_OPERAND = 4  # registers per thread, in every type
_ONLY_READ = ("WARPSYNC", "BAR", "NANOSLEEP", "RET")  # they can name a register first without writing it
_PREDICATE_FIRST = ("SHFL", "LOP3", "ATOM", "ATOMG", "LDG")  # they can write a predicate, and then a register


def read(cubin: bytes) -> list[Instruction]:
    return find(triton_internals.cuobjdump("-sass", cubin))


def find(listing: str) -> list[Instruction]:
    """The offending instructions, on any path through the kernel."""
    code = parse(listing)
    if not code:
        raise ValueError("the listing has no instruction that can be read")
    return [
        code[index]
        for index, busy in sorted(_busy_before(code).items())
        if busy and not busy.keys().isdisjoint(_written(code[index]))
    ]


def _busy_before(code: Sequence[Instruction]) -> dict[int, Busy]:
    """For each instruction that can be reached. Paths are followed until they add nothing new."""
    place = {line.address: index for index, line in enumerate(code)}
    before: dict[int, Busy] = {0: {}}
    changed = [0]
    while changed:
        index = changed.pop()
        after = _after(code[index], before[index])
        for successor in _successors(code[index], index, place):
            known = before.get(successor)
            joined = after if known is None else _joined(known, after)
            if joined != known:
                before[successor] = joined
                changed.append(successor)
    return before


def _after(line: Instruction, busy: Busy) -> Busy:
    if _is_product(line):
        sums, left, *others = line.operands.split(", ")
        columns = int(line.opcode.split(".")[1].split("x")[1])
        held = columns // (4 if line.opcode.split(".")[2] == "F16" else 2)
        after = {**busy, **dict.fromkeys([*_registers(sums, held), *_registers(left, _LEFT_OPERAND)], 0)}
        if "gsb0" in others:  # it commits the group
            after = {register: age + 1 for register, age in after.items()}
    elif line.opcode.startswith("WARPGROUP.DEPBAR"):
        left_running = int(line.operands.split(", ")[1], 16)
        after = {register: age for register, age in busy.items() if age <= left_running}
    else:
        return busy
    return _joined(busy, after) if line.guarded else after


def _joined(one: Busy, other: Busy) -> Busy:
    """The worse of two paths: a younger group outlasts more waits."""
    return {**one, **{register: min(age, one.get(register, age)) for register, age in other.items()}}


def _successors(line: Instruction, index: int, place: Mapping[int, int]) -> Iterator[int]:
    if line.family in ("BRX", "JMX", "JMP"):
        raise ValueError(f"{line.opcode} at {line.address:#x} jumps to a place that cannot be followed")
    if line.family in ("BRA", "CALL"):
        yield place[int(line.operands.split()[-1], 16)]
    # A branch can have its condition among its operands. A subroutine returns to the line after its call.
    leaves = line.family in ("EXIT", "RET") or (line.family == "BRA" and "," not in line.operands)
    if (line.guarded or not leaves) and index + 1 < len(place):
        yield index + 1


def _written(line: Instruction) -> range:
    """A product's own sums do not count: products that share them run in order."""
    if _is_product(line) or line.family in _ONLY_READ:
        return range(0)
    first, *others = line.operands.split(", ")
    if line.family in _PREDICATE_FIRST and first.startswith("P"):
        first = others[0]
    return _registers(first, _width(line))


def _width(line: Instruction) -> int:
    """How many registers an instruction's result takes."""
    suffixes = line.opcode.split(".")[1:]
    if line.family == "LDSM":
        return int(suffixes[-1]) if suffixes[-1] in ("2", "4") else 1
    if line.family == "HMMA":
        return 4 if "F32" in suffixes else 2
    if line.family == "CS2R":
        return 1 if "32" in suffixes else 2
    if "128" in suffixes:
        return 4
    return 2 if {"64", "WIDE"} & set(suffixes) or line.family in ("DADD", "DMUL", "DFMA") else 1


def _is_product(line: Instruction) -> bool:
    return line.family.endswith("GMMA")


def _registers(operand: str, count: int) -> range:
    """Empty if the operand is not a register, as when it lies in shared memory."""
    found = re.match(r"R(\d+)", operand)
    return range(int(found[1]), int(found[1]) + count) if found else range(0)
