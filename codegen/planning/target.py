"""Descriptions of GPUs. Plans are made from these, never from a live device."""

import math
from dataclasses import dataclass, replace

TENSOR_UNITS = {"tf32": 0.5, "tensor": 1, "8-bit": 2}  # each with its peak, as a multiple of that on 16-bit operands


@dataclass(frozen=True)
class Target:
    name: str
    multiprocessors: int
    shared_bytes: int  # that one program may use
    tensor_flops: float  # per second, on 16-bit operands
    plain_flops: float  # per second, in float32 off the tensor cores
    bandwidth: float  # bytes per second
    tma: bool = False
    only_tile: tuple[int, int] | None = None  # the rows and columns to plan with, when a choice has been made

    @property
    def amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def _capability(self) -> int:
        """NVIDIA's number for it, such as 90. An AMD GPU has 0."""
        return 0 if self.amd else int(self.name.removeprefix("sm_"))

    @property
    def tf32(self) -> bool:
        return self.name == "gfx942" or self._capability >= 80

    @property
    def most_sums(self) -> float:
        """Of a program's products. A B200 keeps them in its tensor memory, which unlike registers cannot spill."""
        return 128 * 512 if 100 <= self._capability < 120 else math.inf

    def multiplies(self, dtype: str) -> bool:
        """Whether kernels can take factors of that type. Only the 8-bit ones are ever lacking."""
        if self.amd:  # an MI300's 8-bit floats are another format
            return dtype != "float8_e4m3fn"
        return self._capability >= {"float8_e4m3fn": 89, "int8": 80}.get(dtype, 0)

    def peak(self, unit: str) -> float:
        """FLOP per second of one of `TENSOR_UNITS`, or of "float32" or "float64" arithmetic."""
        if unit in TENSOR_UNITS:
            return self.tensor_flops * TENSOR_UNITS[unit]
        return self.plain_flops / (2 if unit == "float64" else 1)


# An A100, an H100 SXM, a B200 and an MI300X. Rates are rounded: they rank configs and predict nothing finer.
TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", 108, 166_912, 312e12, 19.5e12, 2e12),
        Target("sm_90", 132, 232_448, 800e12, 67e12, 3e12, tma=True),
        Target("sm_100", 148, 232_448, 1800e12, 75e12, 7e12, tma=True),
        Target("gfx942", 304, 65_536, 1000e12, 160e12, 5e12),
    )
}


def describe(name: str, multiprocessors: int, shared_bytes: int) -> Target:
    """A GPU of any architecture: its own sizes, with the rates per multiprocessor of the nearest known one."""
    like = TARGETS.get(name) or TARGETS["gfx942" if name.startswith("gfx") else "sm_80"]
    scale = multiprocessors / like.multiprocessors
    return replace(
        like,
        name=name,
        multiprocessors=multiprocessors,
        shared_bytes=shared_bytes,
        tensor_flops=like.tensor_flops * scale,
        plain_flops=like.plain_flops * scale,
        bandwidth=like.bandwidth * scale,
    )


# With an A10, an RTX 4090 and an RTX 5090, which have less shared memory and take an A100's schedules.
NAMED_TARGETS = TARGETS | {
    name: describe(name, multiprocessors, 101_376)
    for name, multiprocessors in (("sm_86", 72), ("sm_89", 128), ("sm_120", 170))
}

# The interpreter takes an H100's schedules. Its cost is per program, so few multiprocessors give it large tiles.
INTERPRETER = replace(TARGETS["sm_90"], multiprocessors=2)
NO_GPU = "interpreter"  # in the place of a GPU's model
