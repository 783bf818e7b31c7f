"""A plan is plain data: the kernels, grids, arguments and scratch buffers for one problem."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.view import View

Config = Mapping[str, int]
SCRATCH = "scratch_"  # starts the name of each buffer that the launcher allocates
MAX_PROGRAMS = 2**31 - 1


@dataclass(frozen=True)
class Boxes:
    """A view that a kernel reads in boxes of one shape, through a TMA descriptor."""

    view: View
    box: tuple[int, ...]


@dataclass(frozen=True)
class Type:
    """One of Triton's scalar types, such as "int32", as a compile-time argument."""

    name: str
    holds: tuple[int, ...] = field(default=(), compare=False, repr=False)  # of an index: the numbers that decided it


@dataclass(frozen=True)
class RowsOf:
    """The length of a buffer's first axis, read at each launch. It counts `times` for each `per` rows begun."""

    buffer: str
    per: int = 1
    times: int = 1

    def of(self, given: Mapping[str, Any]) -> int:
        rows: int = given[self.buffer].shape[0]
        return -(-rows // self.per) * self.times


@dataclass(frozen=True)
class Given:
    """A number that comes with each launch, among its tensors. It has the example's type, and fits 32 bits."""

    name: str
    example: float = 1

    def of(self, given: Mapping[str, Any]) -> Any:
        return given[self.name]


@dataclass(frozen=True)
class Part:
    """A buffer that lies inside the buffer `whole`, from `offset` elements on."""

    view: View
    whole: str
    offset: int


Argument = View | Boxes | RowsOf | Given | Type | int | str | None


@dataclass(frozen=True)
class Work:
    """What a launch costs, for reports and for the model of time."""

    nbytes: int  # to and from the device's memory
    flops: int = 0  # that the result needs
    issued_flops: int = 0  # with what is spent on padding tiles out
    unit: str = "float32"  # by `Target.peak`'s names
    trips: float = 1  # through the hot loop, per program
    issue: float = 0  # estimated instruction slots, as a share of those that pass at the unit's peak
    fed_bytes: int = 0  # that all programs' loads ask for, where that is more than the tensors hold
    l2_bytes: int | None = None  # what the model expects L2 to send instead: L1 saves some, and sectors waste some
    once: float = 0  # estimated instructions of one warp outside the hot loop, where `issue` does not cover them
    tiles: float = 1  # that a program finishes inside its hot loop


@dataclass(frozen=True)
class Launch:
    """`arguments` may offer more than the kernel takes: the launcher passes those that its signature names."""

    kernel: Kernel
    programs: int  # the grid has one axis, since the other two end at 65,535
    arguments: Mapping[str, Argument]
    writes: tuple[View, ...]
    work: Work
    warps: int = 4
    stages: int = 1
    role: str = "helper"
    # With these, one plan serves any count of rows. `programs` and the views then describe only its own problem.
    grid: RowsOf | Given | None = None
    spans: Mapping[str, RowsOf | Given] = field(default_factory=dict)  # of the scratch buffers that it writes

    @property
    def index_bits(self) -> int:
        return 64 if self.arguments["INDEX"] == Type("int64") else 32

    @property
    def fed_bytes(self) -> int:
        """What all programs read from L2, if L1 holds nothing."""
        return max(self.work.fed_bytes, self.work.nbytes - sum(view.nbytes for view in self.writes))

    @property
    def tiles(self) -> int:
        return round(self.programs * self.work.tiles)

    @property
    def descriptors(self) -> int:
        return sum(isinstance(value, Boxes) for value in self.arguments.values())

    @property
    def variant(self) -> tuple[object, ...]:
        """What the binary depends on: templates spell their compile-time arguments in upper case."""
        constants = {name: value for name, value in self.arguments.items() if name.isupper()}
        constants.pop("PRODUCTS", None)  # it follows from the types
        boxes = [value.box for value in self.arguments.values() if isinstance(value, Boxes)]
        types = [view.dtype for view in self.views()]  # fewer, where an optional tensor is absent
        return self.kernel.name, self.warps, self.stages, constants, boxes, types

    def views(self) -> Iterator[View]:
        for argument in self.arguments.values():
            if isinstance(argument, View | Boxes):
                yield argument.view if isinstance(argument, Boxes) else argument


@dataclass(frozen=True)
class Plan:
    schedule: str
    launches: tuple[Launch, ...]
    config: Config = field(default_factory=dict)
    multiplies_zeros: bool = False  # that it put into the weight, so a NaN can reach outputs whose window lacks it
    needs_timing: bool = False  # it may win a race, but is never the untimed choice
    parts: tuple[Part, ...] = ()

    @property
    def scratch(self) -> dict[str, View]:
        """Each scratch buffer, by the view that reaches furthest into it."""
        written = (view for launch in self.launches for view in launch.writes if view.buffer.startswith(SCRATCH))
        return {view.buffer: view for view in sorted(written, key=lambda view: view.span)}

    @property
    def scratch_bytes(self) -> int:
        return sum(view.span * view.itemsize for view in self.scratch.values())

    @property
    def variant(self) -> str:
        """Plans with equal variants differ only in sizes, and so run the same binaries."""
        return repr([launch.variant for launch in self.launches])

    @property
    def main(self) -> Launch:
        return next((launch for launch in self.launches if launch.role == "main"), self.launches[0])
