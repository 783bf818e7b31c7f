"""Static figures for specs on an H100: their machine code, and the model of time with their instructions put in."""

from collections.abc import Sequence
from dataclasses import dataclass

from convgen.codegen.planning import cost
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import Step, steps
from convgen.runtime.gpu import triton_internals
from convgen.tools import hazards, machine_code
from convgen.tools.compile import compilations, compiled
from convgen.tools.machine_code import Loop

H100 = TARGETS["sm_90"]


@dataclass
class Figures:
    """Of one pass. The loop, hazards, stages and ceiling are its main launch's; the rest covers helpers too."""

    step: Step
    pass_name: str
    schedule: str = ""
    loop: Loop | None = None
    hazards: int = 0  # instructions that overwrite a register of a running product
    stages: int = 0
    ceiling: float = 0  # the share of peak left after padded tiles and a ragged last wave
    spills: int = 0
    shared: int = 0
    scratch_bytes: int = 0
    own_bytes: int = 0
    instructions: int = 0  # of all warps
    fed_bytes: int = 0
    modelled_seconds: float = 0
    roofline_seconds: float = 0


def gauge(specs: Sequence[Spec]) -> list[Figures]:
    figures = {(step, name): Figures(step, name) for spec in specs for step in steps(spec) for name in spec.runs}
    every_step = dict.fromkeys(step for step, _ in figures)
    for one, binaries in compiled([one for step in every_step for one in compilations(step, H100) if one.listed], H100):
        if isinstance(binaries, str):
            raise RuntimeError(f"{one.step.spec.name}, {one.pass_name}: {binaries}")
        row, seconds = figures[one.step, one.pass_name], 0.0
        for launch, binary in zip(one.plan.launches, binaries, strict=True):
            row.spills, row.shared = max(row.spills, binary.spills), max(row.shared, binary.shared)
            listing, load = triton_internals.cuobjdump("-sass", binary.code), 1.0
            instructions = machine_code.instructions(listing, launch)
            row.instructions, row.fed_bytes = row.instructions + instructions, row.fed_bytes + launch.fed_bytes
            if launch.role == "main":
                problem = one.step.problem(one.pass_name)
                row.loop, row.hazards = machine_code.measure(listing), len(hazards.find(listing))
                row.schedule, row.stages = one.plan.schedule, launch.stages
                row.ceiling = launch.work.flops / max(launch.work.issued_flops, 1) * cost.balance(launch.tiles, H100)
                row.scratch_bytes, row.own_bytes = one.plan.scratch_bytes, cost.own_bytes(problem)
                row.roofline_seconds = cost.roofline_seconds(problem, one.plan, H100)
                load = row.loop.issue or 1
            seconds += cost.launch_seconds(launch, H100, load, instructions)
        row.modelled_seconds += max(seconds, cost.host_seconds(one.plan))
    return list(figures.values())
