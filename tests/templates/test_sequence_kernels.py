"""The sequence kernels: every config's values, and what their machine code and plans promise."""

from dataclasses import replace

import pytest
import torch

from convgen.codegen import planner
from convgen.codegen.planning.target import INTERPRETER, TARGETS
from convgen.codegen.specs import specfile
from convgen.codegen.step import steps
from convgen.runtime.gpu import triton_internals
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning.trial import Trial
from convgen.tools import machine_code, samples
from tests.covering import sequence
from tests.support import DEVICE, ROOT

H100 = TARGETS["sm_90"]
WORKLOADS = {spec.name: steps(spec)[0] for spec in specfile.load(ROOT / "benchmarks" / "sequence_workloads.toml")}
ALL = {"activation": "relu", "sequence_ids": True, "prefix": True, "return_prefix": True}
LAST = {"layout": "channels_last"}
RAGGED = [
    sequence((2, 264, 19), **ALL, **LAST),
    sequence((3, 2, 1400), **ALL),
    sequence((2, 3, 203), kernel_size=9, recompute=True, activation="silu", dtype="float32"),
    sequence((3, 264, 5), state=3, state_slots=True, state_positions=True, **LAST),
    sequence((2, 140, 2), kernel_size=4, state=8, activation="silu"),
]


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("step", RAGGED, ids=range(len(RAGGED)))
def test_every_config_is_right_and_stays_inside_its_tensors(step):
    for name in step.spec.passes:
        problem = step.problem(name)
        trial, plans = (
            Trial(samples.call(step, DEVICE), problem),
            {p.variant: p for p in planner.plans(problem, INTERPRETER)},
        )
        assert plans and max(trial.error(Launcher(plan)) for plan in plans.values()) <= 1


def test_a_trial_notices_a_state_that_was_not_brought_up_to_date():
    problem = (step := RAGGED[3]).problem("forward")
    trial, launcher = Trial(samples.call(step, DEVICE), problem), Launcher(planner.candidates(problem, INTERPRETER)[0])
    assert trial.error(lambda tensors: launcher(tensors | {"state": torch.clone(tensors["state"])})) > 1


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_takes_few_launches_and_bytes_with_vector_loads_and_no_spills(compiler, name):
    step = WORKLOADS[name]
    plans = [planner.candidates(step.problem(one), H100)[0] for one in step.spec.passes]
    assert len(plans[0].launches) == 1 and len(plans[-1].launches) <= 2
    for plan, times, binaries in zip(plans, (2, 3), compiler.compile(plans, H100), strict=False):
        assert not isinstance(binaries, str), binaries
        assert not any(binary.spills for binary in binaries)
        if step.spec.state is not None:
            assert not binaries[0].shared
            continue
        listing, x = triton_internals.cuobjdump("-sass", binaries[0].code), step.problem("forward").x
        assert sum(launch.work.nbytes for launch in plan.launches) <= 1.04 * times * x.nbytes
        # Ids are the same for a whole warp, and come one at a time.
        ids = (plan.config["RUN"] + times * 3) * step.spec.sequence_ids
        assert machine_code.measure(listing).narrow_loads <= ids
        # At 85% of the bandwidth, three quarters of the instruction slots are enough.
        slots = times * x.nbytes / (0.85 * H100.bandwidth) * H100.plain_flops / 64
        assert machine_code.instructions(listing, plan.main) <= 0.75 * slots


@pytest.mark.long
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    ("taps", "length", "dtype"),
    [(1, 512, "bfloat16"), (4, 1001, "bfloat16"), (4, 512, "float32"), (7, 512, "bfloat16")],
)
def test_other_widths_types_and_lengths_compile_with_no_spills(compiler, layout, dtype, taps, length):
    keys = {"kernel_size": taps, "dtype": dtype, "layout": layout, "activation": "silu"}
    whole = sequence((4, 1024, length), **keys | {"sequence_ids": True, "prefix": taps > 1, "return_prefix": True})
    decoding = sequence((8, 1024, 1), **keys, state=taps, state_slots=True)
    layers = (whole, sequence(whole.shape, **keys, recompute=True), decoding)
    layers += (replace(decoding, spec=replace(decoding.spec, state_positions=True)),)
    plans = [planner.candidates(step.problem(name), H100)[0] for step in layers for name in step.spec.passes]
    for plan, binaries in zip(plans, compiler.compile(plans, H100), strict=True):
        assert not isinstance(binaries, str), binaries
        assert not binaries[0].spills, (plan.main.kernel.name, plan.config)
