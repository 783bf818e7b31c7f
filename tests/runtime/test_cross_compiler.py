"""The processes that compile a race's candidates."""

from dataclasses import replace

from convgen import Spec
from convgen.codegen import planner
from convgen.codegen.step import Step
from convgen.codegen.target import TARGETS
from convgen.runtime import cross_compiler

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
