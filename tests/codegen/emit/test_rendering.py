"""How a hook's lines land in a template, and what a template can call."""

import re

import jinja2
import pytest

from convgen.codegen.emit import rendering
from convgen.codegen.emit.kernel import TEMPLATES
from convgen.codegen.emit.walk import walks
from convgen.codegen.specs.window import Axis, Window


@pytest.fixture
def render(tmp_path):
    def render(source, **names):
        (tmp_path / "own.py.jinja").write_text(source)
        return rendering.file(tmp_path, "own.py.jinja", names)

    return render


@pytest.mark.parametrize(
    ("hook", "expected"),
    [("", "a\nz\n"), ("b", "a\n    b\nz\n"), ("if b:\n    c\n\nd", "a\n    if b:\n        c\n\n    d\nz\n")],
)
def test_a_hook_alone_on_its_line_takes_that_depth(render, hook, expected):
    assert render("a\n    {{ hook }}\nz\n", hook=hook) == expected


def test_expressions_within_a_line_stay_there(render):
    assert render("    {{ a }} = {{ b }}\n", a="x", b=1) == "    x = 1\n"


@pytest.mark.parametrize(("when", "expected"), [(True, "  if a:\n      b\n      c\n"), (False, "  b\n  c\n")])
def test_lines_go_under_a_header_only_when_asked(render, when, expected):
    source = '  {% filter under("if a:", when=when) %}\n  {{ hook }}\n  {% endfilter %}\n'
    assert render(source, hook="b\nc", when=when) == expected


def test_an_unknown_hook_is_an_error_at_its_own_line(render):
    with pytest.raises(jinja2.UndefinedError, match="missing") as caught:
        render("{{ known }}\n{{ known }}\n{{ missing }}\n", known="a")
    assert [entry.lineno + 1 for entry in caught.traceback if str(entry.path).endswith(".jinja")] == [3]


def test_using_an_operand_is_all_that_declares_it(tmp_path):
    (tmp_path / "own.py.jinja").write_text(
        "def {{ name }}():\n"
        "    n, channel, h, w = 0, 0, 0, 0\n"
        '    {{ operand("gate").rows("rows") }}\n'
        '    tl.store({{ operand("gate").pointers("rows", "channel") }}, 0.0)\n'
    )
    text = rendering.kernel(tmp_path, "own.py.jinja", "own", {"axes": walks(Window((Axis(), Axis())), False)})
    strides = [f"gate_stride_{dimension}" for dimension in "nhwc"]
    assert re.findall(r"^    (\w+)(?:,$|:)", text, re.M) == ["gate_ptr", *strides, "GATE_UNIT"]


def test_templates_leave_decisions_to_python():
    sources = [path.read_text() for path in TEMPLATES.rglob("*.jinja")]
    assert not [source for source in sources if re.search(r"\{% (do|macro|import) |(select|reject)attr", source)]
    assert 0 < sum(source.count("{% set ") for source in sources) < 40
