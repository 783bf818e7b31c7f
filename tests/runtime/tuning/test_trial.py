"""The tuner's check of values passes a right kernel whatever its epilogue, and still fails a wrong one."""

import pytest

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.step import Step
from convgen.runtime.gpu import device
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.tuning.trial import Trial
from convgen.tools import samples
from tests.support import DEVICE


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("text", ["exp(4 * y)", "log(y)", "1 / y", "round(8 * y)", "y > 0", "y * 1e-9", "exp(y - 20)"])
def test_jumps_poles_and_overflow_are_no_faults_of_a_kernel(text, dtype):
    step = Step(Spec(dims=1, kernel_size=3, out_channels=20, epilogue=text, dtype=dtype), (2, 5, 200), tf32=False)
    problem = step.problem("forward", training=False)
    trial = Trial(samples.call(step, DEVICE), problem)
    launcher = Launcher(planner.candidates(problem, device.device_for(DEVICE).target)[0])
    assert trial.error(launcher) <= 1
    is_all_zeros = dtype == "float16" and text in ("y * 1e-9", "exp(y - 20)")
    assert is_all_zeros or trial.error(lambda tensors: launcher(tensors | {"x": tensors["x"].roll(1)})) > 10
