"""What docs/architecture.md says that an extension takes is all that it takes, in a copy of the source."""

import re
import shutil

import pytest

from tests.support import ROOT, python

TEMPLATE = '''
def {{ name }}():
    """One multiply-add at a time."""
    channel = tl.arange(0, BLOCK_C).to(INDEX)[:, None]
    rows = tl.program_id(0).to(INDEX) * 64 + tl.arange(0, 64)[None, :]
    {{ axes.unravel("rows", "y_size_{a}") }}
    channel_ok = channel < OUT
    mask = channel_ok & (n < batch)
    acc = tl.zeros((BLOCK_C, 64), SUM)
    for step in range({{ axes.taps_times("IN") }}):
        tap, c = step // IN, step % IN
        {{ axes.split_tap() }}
        {% for a in axes %}
        cell_{{ a }} = {{ a.cell() }}
        {% endfor %}
        {{ axes.all_inside("x_ok", "(n < batch)") }}
        {{ x.rows("x_rows", "cell_{a}") }}
        {{ weight.offset("entries", axes.weight_taps(), IN="c", OUT="channel") }}
        x = {{ x.load(x.pointers("x_rows", "c"), "x_ok") }}
        acc += x.to(SUM) * {{ weight.load("weight_ptr + entries", "channel_ok") }}
    {{ y.store() }}
'''
MODULE = """
import math

from convgen.codegen.planning.plan import Launch, Plan, Work
from convgen.codegen.schedules import base
from convgen.codegen.schedules.gemm.pointers import window_kernel
from convgen.codegen.schedules.schedule import Schedule


def kernels(task):
    yield window_kernel("naive", task)


def plans(problem, target):
    rows, channels = math.prod(problem.y.shape) // problem.y.shape[1], problem.y.shape[1]
    arguments = base.window_arguments(problem, rows) | base.result_arguments(problem) | base.weight_arguments(problem)
    arguments["BLOCK_C"] = base.power_of_two(channels)
    free = Work(0)  # so that the planner picks it
    main = Launch(*kernels(problem.task), base.cdiv(rows, 64), arguments, base.written(problem), free, role="main")
    yield Plan("naive", (main,))


NEEDS = {
    "a forward pass": lambda task: task.pass_name == "forward",
    "one group and padding with zeros": lambda task: task.channels[0] == 1 and not task.window.has_modes,
}
SCHEDULE = Schedule(plans, kernels, "naive", needs=NEEDS)
"""
SPEC = """
[ops.block]
op = "conv"
dims = 2
kernel_size = 3
padding = 1
bias = true
epilogue = "softsign(y * gain) + skip"
operands = { gain = ["channel"], skip = ["batch", "channel", "spatial"] }
activation = "softsign"
out_channels = 5
shapes = [[2, 3, 6, 7]]
"""


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(ROOT / "convgen", tmp_path / "new" / "convgen", ignore=shutil.ignore_patterns("*.pyc"))


def insert(path, after, line):
    text = path.read_text()
    assert text.count(after) == 1
    path.write_text(text.replace(after, f"{after}{line}\n"))


def test_a_function_is_one_row_a_schedule_two_files_and_a_line_and_an_operand_nothing(copy, tmp_path):
    (row,) = re.findall(r'^"softsign".*', (ROOT / "docs" / "architecture.md").read_text(), re.M)
    insert(copy / "codegen" / "specs" / "functions.py", "FUNCTIONS = {\n", row)

    (copy / "templates" / "gemm" / "naive.py.jinja").write_text(TEMPLATE.lstrip())
    (copy / "codegen" / "schedules" / "gemm" / "naive.py").write_text(MODULE)
    registry = copy / "codegen" / "schedules" / "registry.py"
    insert(registry, "SCHEDULES = (\n", "naive.SCHEDULE,")
    insert(registry, "schedules.gemm import (\n", "naive,")

    (tmp_path / "ops.toml").write_text(SPEC)
    done = python("-P", "-m", "convgen", "verify", tmp_path / "ops.toml", PYTHONPATH=copy.parent)
    assert done.returncode == 0 and "6 of 6 results match" in done.stdout, done.stdout + done.stderr
    assert re.search(r"forward +naive", done.stdout) and "grad_operands.gain" in done.stdout
