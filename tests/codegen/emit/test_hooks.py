"""Hooks give Python, so their arithmetic can be run on plain integers."""

import itertools
from types import SimpleNamespace

import pytest

from convgen.codegen.emit import scope
from convgen.codegen.emit.result import Result
from convgen.codegen.emit.text import accumulate, linear
from convgen.codegen.emit.walk import walks
from convgen.codegen.specs.epilogue import Activation, Epilogue
from convgen.codegen.specs.window import Axis, Window

SCALAR = SimpleNamespace(where=lambda test, yes, no: yes if test else no, minimum=min, maximum=max)


def axes_of(*axes, backwards=False, flip=False):
    return scope.names({"axes": walks(Window(axes), backwards), "flip": flip})["axes"]


def run(source, **names):
    names["tl"] = SCALAR
    exec(source, names)
    return names


@pytest.mark.parametrize(
    ("terms", "expected"),
    [([("h", 2), ("tap", 1), -1], "h * 2 + tap - 1"), ([("h", -1), None, 0, ("w", 0)], "-h"), ([0], "0")],
)
def test_a_sum_has_no_idle_terms(terms, expected):
    assert linear(*terms) == expected


def test_a_long_sum_continues_on_further_lines():
    source = accumulate("total", "+", [f"(a * {number})" for number in range(40)])
    assert run(source, a=1)["total"] == sum(range(40)) and max(map(len, source.splitlines())) < 100


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("replicate", "00012333"), ("reflect", "21012321"), ("circular", "23012301")],
)
def test_a_cell_in_the_padding_folds_back_by_the_mode(mode, expected):
    source = axes_of(Axis(5, before=2, after=2, mode=mode)).last.fold_in()
    assert "".join(str(run(source, cell_w=cell, x_size_w=4)["cell_w"]) for cell in range(-2, 6)) == expected


@pytest.mark.parametrize("flip", [False, True])
def test_a_flat_tap_splits_and_joins_again(flip):
    axes = axes_of(Axis(2), Axis(1), Axis(3), flip=flip)
    source = axes.split_tap() + "\n" + axes.flat_tap("entry", axes.weight_taps())
    assert [run(source, tap=tap)["entry"] for tap in range(6)] == sorted(range(6), reverse=flip)


@pytest.mark.parametrize("before", [0, 3, None])
def test_a_phase_visits_exactly_the_windows_that_hold_its_cell(before):
    pad = 2 if before is None else before
    for size, stride, dilation in itertools.product((1, 3, 4), (2, 3, 4), (1, 2, 3)):
        a = axes_of(Axis(size, stride, dilation, before, before), backwards=True).last
        for phase in range(stride):
            names = run(a.take_phase(), program=phase, phases_w=stride, pad_w=pad, w=5)
            taps = range(names.get("taps_w", a.taps))
            visited = [eval(f"{a.cell()}, {a.weight_tap(False)}", names | {"tap_w": tap}) for tap in taps]
            starts = [(5 * stride + phase + pad - tap * dilation, tap) for tap in range(size)]
            assert visited == [(start // stride, tap) for start, tap in starts if start % stride == 0]


def test_an_epilogue_adds_its_addends_before_its_activation():
    y = Result("y", axes_of(Axis()), Epilogue(bias=True, residual=True, activation=Activation("sigmoid")))
    assert y.store().splitlines() == [
        "acc += tl.load(bias_ptr + channel * BIAS_STRIDE, channel_ok).to(SUM)",
        "residual_rows = n * residual_stride_n + w * residual_stride_w",
        "acc += tl.load(residual_ptr + (residual_rows * RESIDUAL_UNIT + channel * residual_stride_c), mask).to(SUM)",
        "y_rows = n * y_stride_n + w * y_stride_w",
        "y_offsets = y_rows * Y_UNIT + channel * y_stride_c",
        "acc = tl.sigmoid(acc)",
        "tl.store(y_ptr + y_offsets, acc, mask)",
    ]
