"""Each unpromised part of Triton that convgen uses is still where it was."""

import json

import torch

from convgen.runtime.gpu import triton_internals
from tests.runtime.stub_cuda import library
from tests.support import DEVICE, python

STAND_IN = """
import json, torch
from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.step import Step
from convgen.codegen.planning.target import TARGETS
from convgen.runtime.gpu import triton_internals as internals
from convgen.runtime.gpu.launcher import Launcher
from convgen.runtime.base.tensors import allocate

spec = Spec(dims=1, kernel_size=1, out_channels=16, dtype="float16", layout="channels_last")
problem = Step(spec, (1, 16, 700)).problem("forward")
plan = planner.candidates(problem, TARGETS["sm_80"])[0]
launcher, grids, seen = Launcher(plan), [], {}
for name in ("sm_80", "sm_90"):
    internals.use_stand_in_driver(TARGETS[name], grids.append)
    (compiled,) = launcher.compile({view.buffer: allocate(view, torch.device("meta")) for view in problem.views})
    binary = internals.binary(compiled)
    listing = internals.cuobjdump("-sass", binary.code)
    seen[name] = [name in listing, binary.registers > 0, binary.shared > 0, internals.shared_memory_limit(0)]
print(json.dumps([internals.interpreting(), grids == [(plan.main.programs, 1, 1)] * 2, seen]))
"""


def test_the_stand_in_driver_sees_the_plans_grid_and_compiles_each_target_apart():
    done = python("-c", STAND_IN, without=["TRITON_INTERPRET"])
    assert done.returncode == 0, done.stderr
    seen = {"sm_80": [True, True, True, 166_912], "sm_90": [True, True, True, 232_448]}
    assert json.loads(done.stdout) == [False, True, seen]


def test_interpreting_tells_which_mode_this_process_is_in():
    assert triton_internals.interpreting() == (torch.device("cpu") == DEVICE)


def test_the_interpreters_options_are_changed_for_one_turn_only():
    from triton.runtime.interpreter import interpreter_builder

    with triton_internals.interpreter_turn():
        assert not interpreter_builder.options.sanitize_overflow
    assert interpreter_builder.options.sanitize_overflow


WITHOUT_A_CACHE = """
import warnings
internals.use_stand_in_driver(TARGETS["sm_80"], grids.append)
with warnings.catch_warnings(record=True) as warned:
    for _ in range(2):
        launcher({view.buffer: allocate(view, torch.device("meta")) for view in problem.views})
print(grids == [(plan.main.programs, 1, 1)] * 2, [str(one.message)[:33] for one in warned])
"""


def test_launches_go_on_where_tritons_cache_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    program = STAND_IN.partition("for name in")[0] + WITHOUT_A_CACHE
    done = python("-c", program, without=["TRITON_INTERPRET"], TRITON_CACHE_DIR=tmp_path / "file" / "cache")
    assert done.stdout == """True ["convgen cannot use Triton's cache"]\n""", done.stderr


WITHOUT_A_C_COMPILER = """
import os
from triton.backends.nvidia import driver
from convgen.runtime.gpu import cross_compiler
driver.CudaUtils()  # as Triton builds it when it first meets a GPU
assert cross_compiler.compile_here(plan, TARGETS["sm_80"], inspect=False) == ([], False)
(compiled,) = launcher.compile({view.buffer: allocate(view, torch.device("meta")) for view in problem.views})
os.environ["CC"] = "/nonexistent"
real = driver.CudaDriver()
driver.triton.runtime.driver.set_active(real)
real.launcher_cls(compiled.src, compiled.metadata)
"""


def test_once_a_plan_is_compiled_ahead_its_first_launch_needs_no_c_compiler(tmp_path):
    program = STAND_IN.partition("for name in")[0] + WITHOUT_A_C_COMPILER
    done = python("-c", program, without=["TRITON_INTERPRET"], TRITON_CACHE_DIR=tmp_path, **library.build(tmp_path))
    assert done.returncode == 0, done.stderr


AFTER_INDUCTOR = """
import os, triton
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
from convgen.runtime.gpu.cross_compiler import CrossCompiler
os.environ["TRITON_CACHE_DIR"] = inductors = triton_cache_dir(0)  # as its first kernel does
assert CrossCompiler(workers=1).warm([plan], TARGETS["sm_80"])[0].result() is None
internals.use_stand_in_driver(TARGETS["sm_80"])
hits = []
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
launcher({view.buffer: allocate(view, torch.device("meta")) for view in problem.views})
print(hits, os.path.exists(inductors), os.environ["TRITON_CACHE_DIR"] == inductors)
"""


def test_binaries_stay_in_the_users_cache_when_inductor_names_its_own(tmp_path):
    program, folders = STAND_IN.partition("for name in")[0] + AFTER_INDUCTOR, ("TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR")
    without = ["TRITON_INTERPRET", "TRITON_CACHE_DIR"]
    done = python("-c", program, without=without, **{name: tmp_path / name for name in folders})
    assert done.stdout == "[True] False True\n", done.stderr
    assert list(tmp_path.glob("TRITON_HOME/.triton/cache/*/*.cubin"))


def test_a_descriptor_that_skips_the_checks_equals_one_that_passed_them():
    from triton.tools.tensor_descriptor import TensorDescriptor

    describe = triton_internals.descriptors((4, 16), (16, 1), (2, 8))
    for tensor in (torch.zeros(4, 16), torch.zeros(4, 16)):
        made, checked = describe(tensor), TensorDescriptor(tensor, [4, 16], [16, 1], [2, 8])
        assert made.base is tensor and type(made) is TensorDescriptor and vars(made) == vars(checked)
