"""Rendered kernels hold nothing idle, and taking that out changes nothing that they do."""

import ast
import itertools
import re
import textwrap

import pytest

from convgen.codegen.emit.tidy import tidied
from tests import programs
from tests.covering import packages

# The copies that do something: they carry a value round a loop, give it on one path of a branch, or save it from being
# overwritten.
COPIES = {
    *("acc = results", "acc = sums", "taps = winners", "parts = halves", "parts = pairs"),
    *("sums = updated", "sums = younger", "x = ahead", "x = x_ahead", "y = y_ahead", "ys = latest"),
    *("x_ok = tap_ok", "weight_ok = channel_ok", "offsets = index", "x_stride_w = 1", "y_stride_w = 1"),
    *("parts = joined", "last_parts = parts", "w = rows", "past = younger", "totals = updated", "tile = program"),
    *(f"{name}_stride_w = 1" for name in ("ids", "result", "state", "weight")),
}
# Counters and searches start from these.
STARTS = {"tma": r"(c|tap_\w) = 0", "gemm": r"first_tap = \d", "rolling_weight": "row = top"}
STARTS |= {"sliding": r"tap_h = \d+", "widening_edges": "index = 0"}


def assignments(statement):
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return list(zip(targets, values, strict=True))
        case ast.AugAssign(target, operator, value):
            return [(target, ast.BinOp(target, operator, value))]
        case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
            return [(target, value)]
    return []


def names(*nodes):
    return {one.id for node in nodes for one in ast.walk(node) if isinstance(one, ast.Name)}


def live_before(body, live, useful):
    """A backward analysis, which shares nothing with the pass. `useful` gains the targets that are read."""
    for statement in reversed(body):
        if pairs := assignments(statement):
            read = {target: value for target, value in pairs if names(target) & live}
            useful.update(read)
            live = live - names(*(target for target, _ in pairs)) | names(*read.values())
        elif isinstance(statement, ast.If):
            paths = (live_before(path, live, useful) for path in (statement.body, statement.orelse))
            live = names(statement.test).union(*paths)
        elif isinstance(statement, ast.For):
            while more := live_before(statement.body, live, useful) - names(statement.target) - live:
                live = live | more
            live = live | names(statement.iter)
        elif isinstance(statement, ast.While):
            live = live | names(statement.test)
            while more := live_before(statement.body, live, useful) - live:
                live = live | more
        else:
            live = live | names(statement)
    return live


def idle(template, source):
    """The dead assignments, and the copies that have no excuse."""
    function, useful = ast.parse(source).body[-1], set()
    live_before(function.body, set(), useful)
    pairs = {pair: " = ".join(map(ast.unparse, pair)) for node in ast.walk(function) for pair in assignments(node)}
    copies = [text for (_, value), text in pairs.items() if isinstance(value, ast.Name | ast.Constant)]
    return (
        [text for (target, _), text in pairs.items() if target not in useful],
        [text for text in copies if text not in COPIES and not re.fullmatch(STARTS.get(template, ""), text)],
    )


def function(body):
    return "def one():\n" + textwrap.indent(body, "    ") + "\n"


@pytest.mark.parametrize("every", [10, pytest.param(1, marks=pytest.mark.long)])
def test_no_kernel_has_a_dead_assignment_or_a_needless_copy(every):
    untidy = function("a, b = c, d + 1\nfor _ in range(e):\n    b += a\nf(a)")
    assert idle("", untidy) == (["b = d + 1", "b = b + a"], ["a = c"])
    kernels = sorted(set().union(*packages().values()), key=lambda kernel: (kernel.template, kernel.name))
    for template, own in itertools.groupby(kernels, lambda kernel: kernel.template):
        for kernel in list(own)[::every]:
            assert idle(template, kernel.render()) == ([], []), kernel.name


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# Why.\na, b = (x | y) + 1, x // 2  # How.\n\nf(a)", "# Why.\na = (x | y) + 1  # How.\n\nf(a)"),
        ("a = x\nb = a\nf((b & y) == 0)", "f((x & y) == 0)"),
        ("a = x\na &= y < z\nf(a)", "a = x & (y < z)\nf(a)"),
        ("a = 0\nf((a + x) * 2, y - a * 3, [a], x * a)", "f(x * 2, y, [0], x * 0)"),
        ("A: tl.constexpr = B\nf(A)", "f(B)"),
        ("for j in tl.static_range(3):\n    a = j\n    f(a // 2)", "for j in tl.static_range(3):\n    f(j // 2)"),
        ("a = 0\nfor j in range(x):\n    a += j\n    f(j)", "for j in range(x):\n    f(j)"),
    ],
)
def test_what_is_idle_goes_and_the_rest_stays_as_written(before, after):
    assert tidied(function(before)) == function(after)


@pytest.mark.parametrize(
    "body",
    [
        "a = x\nx += 1\nf(a, x)",
        "a = x\nfor j in range(y):\n    f(a, j)\n    x = g(x)",
        "a = x\nif y:\n    a = g(z)\nf(a)",
        "a = x\nwhile a:\n    a -= 1",
        "for j in range(1):\n    b = g(j)\n    x = b\nf(x)",
        "a = tl.atomic_add(x, 1)",
        # These make a tensor of a constant.
        "a = X\nf(a)",
        "a = 0\nf(a.to(X))",
        "a = 0\nf((a - 3) // 2)",
        "for j in tl.static_range(3):\n    a = j\n    f(tl.cdiv(a - 5, 2))",
        "for j in tl.static_range(-3, 3):\n    a = j\n    f(a % 2)",
    ],
)
def test_what_does_something_stays(body):
    assert tidied(function(body)) == function(body)


def test_random_programs_do_the_same_once_tidied():
    shorter = 0
    for source in itertools.islice(programs.draw(), 400):
        tidy = tidied(source)
        assert programs.run(tidy) == programs.run(source), source
        shorter += len(tidy) < len(source)
    assert shorter > 300
