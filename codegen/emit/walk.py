"""A window as templates see it: per axis, how a kernel walks from a position and a tap to a cell."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache

from convgen.codegen.specs.epilogue import Epilogue
from convgen.codegen.specs.window import Axis, Window

AXIS_NAMES = "vutdhw"
MASK_BITS = 31


@dataclass(frozen=True)
class Walk:
    """Position `p` and its `j`-th tap read cell `p * step + origin + j * tap_step`.

    Backwards through a stride, positions are split into phases by their remainder modulo the stride. Each phase is a
    stride-1 convolution over every `period`-th tap, so no zero is multiplied.
    """

    name: str
    size: int
    stride: int
    dilation: int
    before: int | None  # None: an argument
    mode: str
    step: int
    tap_step: int
    origin: int | None  # None: found at run time, from the phase or the padding argument
    taps: int  # that one position meets, at most
    bounded: bool  # a cell can lie outside the tensor, and then counts as zero
    bit: int | None = None  # the first of this axis's bits in a mask of taps, if they fit
    skips: bool = False  # a tile leaves out the taps that fall on padding for all of its rows
    phased: bool = False
    period: int = 1
    ragged: bool = False  # phases differ in their number of taps
    spacing: int = 1  # only remainders that are multiples of this have any tap
    inverse: int = 1  # takes remainder / spacing to the first tap, modulo the period


def axis_names(dims: int) -> str:
    return AXIS_NAMES[-dims:]


@lru_cache(maxsize=1024)
def walks(window: Window, transposed: bool) -> tuple[Walk, ...]:
    result, bits = [], 0
    for name, axis in zip(axis_names(len(window.axes)), window.axes, strict=True):
        walk = _backwards(name, axis) if transposed else _forwards(name, axis)
        if walk.bounded and axis.upsample == 1 and bits + walk.taps <= MASK_BITS:
            walk, bits = replace(walk, bit=bits), bits + walk.taps
        result.append(walk)
    # Only with three axes or more does a tile usually lie within one position of the first.
    first = result[0]
    if len(result) >= 3 and first.bit is not None and 1 < first.taps <= 7 and not any(w.phased for w in result):
        result[0] = replace(first, skips=True)
    return tuple(result)


@lru_cache(maxsize=1024)
def phase_taps(axis: Axis, before: int, size: int) -> Counter[int]:
    """How many phases have each number of taps, on an axis whose input has `size` cells."""
    phases = Counter((tap * axis.dilation - before) % axis.stride for tap in range(axis.size))
    return Counter(taps for phase, taps in phases.items() if phase < size)


def _forwards(name: str, axis: Axis) -> Walk:
    origin = None if axis.before is None else -axis.before
    bounded = axis.padded and axis.mode == "zeros"
    given = (name, axis.size, axis.stride, axis.dilation, axis.before, axis.mode)
    return Walk(*given, step=axis.stride, tap_step=axis.dilation, origin=origin, taps=axis.size, bounded=bounded)


def _backwards(name: str, axis: Axis) -> Walk:
    period, spacing = axis.tap_period, math.gcd(axis.stride, axis.dilation)
    covered = axis.stride == 1 and all(pad is not None and pad >= axis.extent - 1 for pad in (axis.before, axis.after))
    return replace(
        _forwards(name, axis),
        step=1,
        tap_step=-(axis.dilation // spacing),
        origin=axis.before if axis.stride == 1 else None,
        taps=-(-axis.size // period),
        bounded=not covered,
        phased=axis.stride > 1,
        period=period,
        ragged=spacing > 1 or axis.size % period != 0,
        spacing=spacing,
        inverse=pow(axis.dilation // spacing, -1, period),
    )


def label(window: Window, epilogue: Epilogue | None = None, prefix: bool = False) -> str:
    """A few letters for a kernel's name, such as "k3x3_s2_p1_bias_relu". Padding is that before, or n by the call."""
    words = ["k" + "x".join(map(str, window.sizes))]
    for letter, field, usual in (("s", "stride", 1), ("d", "dilation", 1), ("p", "before", 0), ("u", "upsample", 1)):
        numbers = [getattr(axis, field) for axis in window.axes]
        if set(numbers) != {usual}:
            texts = ["n" if number is None else str(number).replace("-", "m") for number in numbers]
            words.append(letter + "x".join(texts if len(set(texts)) > 1 else texts[:1]))
    words += ["prefix"] * prefix
    words += epilogue.words if epilogue else []
    return "_".join(words)
