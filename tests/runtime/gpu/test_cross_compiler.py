"""The processes that compile a race's candidates."""

import signal
import subprocess
import sys
import threading
from concurrent import futures
from dataclasses import replace
from functools import partial

import pytest

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.step import Step
from convgen.runtime.gpu import cross_compiler
from tests.support import python

H100 = TARGETS["sm_90"]
SPEC = Spec(dims=1, kernel_size=1, out_channels=16, dtype="float16", layout="channels_last")
PLAN = planner.candidates(Step(SPEC, (1, 16, 700)).problem("forward"), H100)[0]


def test_a_plan_that_is_broken_or_too_large_is_named_and_a_dead_worker_replaced(compiler):
    broken = replace(PLAN, launches=(replace(PLAN.main, arguments={**PLAN.main.arguments, "BLOCK_M": 3}),))
    good, bad = (future.result() for future in compiler.warm([PLAN, broken], H100))
    assert good is None and "CompilationError" in bad
    for worker in compiler._workers.values():
        worker.kill()
    assert "OutOfResources" in compiler.warm([PLAN], replace(H100, name="sm_89", shared_bytes=16))[0].result()


def test_where_no_worker_can_start_no_plan_is_blamed(monkeypatch):
    monkeypatch.setattr(cross_compiler.sys, "executable", "/nonexistent")
    with cross_compiler.CrossCompiler() as compiler:
        assert compiler.warm([PLAN], H100)[0].result() is None
        assert "did not start" in next(compiler.compile([PLAN], H100))


def test_the_last_to_ask_is_served_first_unless_it_can_wait():
    started, release, order = threading.Event(), threading.Event(), []
    with cross_compiler.CrossCompiler(workers=1) as compiler:
        compiler._submit([lambda: (started.set(), release.wait())])
        started.wait()
        answers = [
            answer
            for names, urgent in (("ab", True), ("cd", False), ("ef", True))
            for answer in compiler._submit([partial(order.append, name) for name in names], urgent)
        ]
        release.set()
        futures.wait(answers)
    assert "".join(order) == "efabcd"


LEAVE_EARLY = """
import atexit
atexit.register(lambda: print(sum(answer.cancelled() for answer in answers)))  # it runs last
from tests.runtime.gpu.test_cross_compiler import H100, PLAN, cross_compiler
answers = cross_compiler.CrossCompiler(workers=1, background=True).warm([PLAN] * 500, H100)
"""


def test_a_program_ends_without_waiting_for_its_queue():
    done = python("-c", LEAVE_EARLY)
    assert (done.returncode, done.stderr) == (0, "") and int(done.stdout) >= 499


@pytest.mark.parametrize(("number", "is_the_plans"), [(signal.SIGSEGV, True), (signal.SIGKILL, False)])
def test_a_compiler_that_crashes_twice_blames_the_plan_but_one_that_is_killed_does_not(
    monkeypatch, number, is_the_plans
):
    no_core = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    program = f"{no_core}; os.read(0, 1); os.close(0); os.kill(os.getpid(), {number:d})"
    start = partial(subprocess.Popen, [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    monkeypatch.setattr(cross_compiler, "_start", lambda _: start())
    with cross_compiler.CrossCompiler(workers=1) as compiler:
        (answer,) = compiler.warm([PLAN], H100)
        assert "crashed" in answer.result() if is_the_plans else isinstance(answer.exception(), ChildProcessError)
