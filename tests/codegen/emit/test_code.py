"""Two kernels with one digest do the same. Otherwise an upgrade would run an old kernel that does something else."""

import contextlib
import itertools

import pytest

from convgen.codegen.emit import code
from tests import programs
from tests.covering import TEMPLATES, packages


def digest(body, name="one"):
    found = code.digest(f"def {name}(x, y, C: tl.constexpr):\n    " + body.replace("\n", "\n    "))
    assert found
    return found


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("x += y\nf(x)", "x = x + y\nf(x)", True),
        ("a = x * y\nb = a\nc = b + 1\nf(b)", "d = x * y\nf(d)", True),
        ("a = 0\nf(x + a)", "f(x)", True),
        ("for j in tl.static_range(1):\n    f(j * 2 + x)", "f(x)", True),
        ("f(x + 0)", "f(x)", False),
        ("a = 0\nf(x * a)", "f(0)", False),
        ("a = 0.0\nf(x + a)", "f(x)", False),
        ("f(1)", "f(1.0)", False),
        ("a = C\nf(a)", "f(C)", False),
        ("a = C - 3\nf(a // 2)", "a: tl.constexpr = C - 3\nf(a // 2)", False),
        ("a = 0\nf((a - 3) // 2)", "f((0 - 3) // 2)", False),
        ("a = tl.load(x)\ntl.store(x, 1)\nf(a)", "tl.store(x, 1)\na = tl.load(x)\nf(a)", False),
        ("a = tl.atomic_add(x, 1)\nf(y)", "f(y)", False),
        ("a, b = g(x)\nf(a)", "a, b = g(x)\nf(b)", False),
        ("x, y = y, x\nf(x, y)", "x = y\ny = x\nf(x, y)", False),
        ("if C:\n    x = y\nf(x)", "if C:\n    y = x\nf(y)", False),
        ("if C:\n    f(x)\nelse:\n    f(y)", "if C:\n    f(x)\nf(y)", False),
        ("for j in range(C):\n    f(x)\n    x = y", "for j in range(C):\n    f(x)", False),
        ("for j in range(C):\n    f(j)", "for j in tl.static_range(C):\n    f(j)", False),
    ],
)
def test_only_what_a_kernel_does_counts(one, other, is_same):
    assert (digest(one) == digest(other, name="other")) == is_same


@pytest.mark.parametrize("body", ["for j in x:\n        f(j)", "x[0] = 1", "f([x for x in y])", "del x"])
def test_code_that_it_cannot_follow_has_no_digest(body):
    assert code.digest(f"def one(x, y):\n    {body}\n") is None


@pytest.mark.parametrize("template", sorted(TEMPLATES))
def test_any_slip_in_a_real_kernel_changes_its_digest(template):
    kernels = (one for package in packages().values() for one in package if one.template == template)
    kernel = max(kernels, key=lambda one: (len(one.name), one.name))
    digests = [code.digest(mutant) for mutant in programs.mutants(kernel.render(), 16)]
    assert len(digests) == 16 and kernel.code not in digests


def test_a_slip_in_a_random_program_keeps_its_digest_only_if_it_does_the_same():
    harmless = 0
    for source in itertools.islice(programs.draw(), 80):
        expected, stored = code.digest(source), programs.run(source)
        for mutant in programs.mutants(source, 25):
            if code.digest(mutant) == expected:
                with contextlib.suppress(KeyError):  # a dead statement now reads a counter outside its loop
                    assert programs.run(mutant) == stored, mutant
                    harmless += 1
    assert harmless > 100
