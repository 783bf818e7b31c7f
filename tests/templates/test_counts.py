"""A launch's instructions and its bytes from L2: limits on them, and a second count that asks the planner nothing."""

import os
import re
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy
import pytest

from convgen.codegen import planner
from convgen.codegen.planning.plan import Plan
from convgen.runtime.base.tensors import allocate
from convgen.runtime.gpu import triton_internals
from convgen.runtime.gpu.launcher import Launcher
from convgen.tools import machine_code
from convgen.tools.gauge import H100
from tests.covering import layer
from tests.support import DEVICE

STEM = layer((128, 3, 224, 224), 64, 7, stride=2, padding=3)
TO_RGB = layer((4, 64, 512, 512), 3, 3)


def first_choice(compiler, step, pass_name="forward"):
    """Its launches, each with its machine code."""
    plan = planner.candidates(step.problem(pass_name), H100)[0]
    (binaries,) = compiler.compile([plan], H100)
    assert not any(one.spills for one in binaries)
    return [
        (launch, triton_internals.cuobjdump("-sass", one.code))
        for launch, one in zip(plan.launches, binaries, strict=True)
    ]


def test_resnets_stem_takes_few_instructions(compiler):
    assert sum(machine_code.instructions(code, launch) for launch, code in first_choice(compiler, STEM)) <= 45e6


@pytest.mark.parametrize(("step", "pass_name", "most"), [(STEM, "grad_input", 1300e6), (TO_RGB, "forward", 500e6)])
def test_a_layer_that_narrows_reads_its_cells_few_times(step, pass_name, most):
    assert sum(launch.fed_bytes for launch in planner.candidates(step.problem(pass_name), H100)[0].launches) <= most


@pytest.mark.parametrize("stride", [1, 2])
def test_a_wide_layer_loads_and_stores_by_tma(compiler, stride):
    ((_, code),) = first_choice(compiler, layer((64, 256, 28, 28), 256, 3, stride=stride))
    assert "UTMALDG" in code and "UTMASTG" in code and "LDG" not in code.replace("UTMALDG", "")


@pytest.mark.parametrize(("dtype", "product"), [("int8", "IGMMA"), ("float8_e4m3fn", "QGMMA")])
def test_in_8_bits_it_is_one_launch_on_those_tensor_cores(compiler, dtype, product):
    scaled = {"epilogue": "y * scale", "operands": {"scale": "channel"}, "dtype": dtype, "out_dtype": "bfloat16"}
    ((_, code),) = first_choice(compiler, layer((64, 256, 28, 28), 256, 3, **scaled))
    assert product in code and "HGMMA.64" not in code


def interpreted(plan):
    """The bytes that its loads fetch, and the multiply-adds of its products."""
    from triton.runtime.interpreter import InterpreterBuilder as Builder

    seen, load, dot = Counter(), Builder.create_masked_load, Builder.create_dot

    def counted_load(builder, pointers, mask, *others, **keys):
        value = load(builder, pointers, mask, *others, **keys)
        seen["bytes"] += numpy.count_nonzero(numpy.broadcast_to(mask.data, value.data.shape)) * value.data.itemsize
        return value

    def counted_dot(builder, left, right, *others):
        seen["multiply-adds"] += left.data.size * right.data.shape[-1]
        return dot(builder, left, right, *others)

    views = {view.buffer: view for view in sorted(plan.main.views(), key=lambda view: view.span)}
    with mock.patch.multiple(Builder, create_masked_load=counted_load, create_dot=counted_dot):
        Launcher(Plan("alone", (plan.main,)))({name: allocate(view, DEVICE).zero_() for name, view in views.items()})
    return seen


def walked(code, launch, multiply_adds):
    """Each warp runs all lines once, and the loop around the products until they are all done."""
    lines = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", code) if "NOP" not in text}
    end = max(at for at, text in lines.items() if "EXIT" in text)
    shapes = {at: re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", text) for at, text in lines.items()}
    done = {at: numpy.prod([int(side) for side in shape.groups()]) / 4 for at, shape in shapes.items() if shape}
    jumps = [(int(text.split()[-1], 16), at) for at, text in lines.items() if "BRA" in text and at < end]
    first, last = max((goal, at) for goal, at in jumps if any(goal <= product <= at for product in done))
    inside = sum(first <= at <= last for at in lines)
    trips = multiply_adds / sum(count for at, count in done.items() if first <= at <= last)
    return launch.programs * launch.warps * (sum(at <= end for at in lines) - inside) + trips * inside


HALF = {"dtype": "float16"}


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="only the interpreter shows its loads")
@pytest.mark.parametrize(
    ("step", "pass_name", "schedule"),
    [
        (layer((1, 128, 32, 32), 128, 3, **HALF), "forward", "tma"),
        (layer((1, 128, 30, 30), 128, 3, **HALF), "forward", "gemm"),
        (layer((2, 64, 32, 32), 64, 3, **HALF), "grad_weight", "gemm"),
        (layer((1, 3, 128, 128), 64, 7, stride=2, padding=3, **HALF), "forward", "widening"),
        (layer((1, 3, 64, 224), 64, 7, stride=2, padding=3, **HALF), "grad_input", "narrowing"),
        (layer((1, 64, 24, 250), 3, 3, **HALF), "forward", "narrowing"),
    ],
)
def test_both_counts_agree_with_the_interpreters(compiler, step, pass_name, schedule):
    plans = planner.plans(step.problem(pass_name), replace(H100, multiprocessors=2))
    plan = next(plan for plan in plans if plan.schedule == schedule)
    seen, (binaries,) = interpreted(plan), compiler.compile([plan], H100)
    code = triton_internals.cuobjdump("-sass", binaries[plan.launches.index(plan.main)].code)
    assert plan.main.fed_bytes == pytest.approx(seen["bytes"], rel=0.1)
    assert machine_code.instructions(code, plan.main) == pytest.approx(
        walked(code, plan.main, seen["multiply-adds"]), rel=0.1
    )
