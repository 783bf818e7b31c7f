"""A kernel's parameters follow from its body."""

import ast
import textwrap

import pytest

from convgen.codegen.emit import signature


def completed(body, template="any"):
    return signature.complete(template, "def kernel():\n" + textwrap.indent(body, "    ") + "\n")


def parameters(body):
    return [one.arg for one in ast.parse(completed(body)).body[-1].args.args]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = b\nc = a", "b"),
        ("a = a + 1", "a"),
        ("a += b", "a b"),
        ("a = 0\na += 1", ""),
        ("a, b = b, 1\nc = a", "b"),
        ("A: tl.constexpr = B\nc = A", "B"),
        ("if a:\n    b = 1\nc = b", "a b"),
        ("if a:\n    b = 1\nelse:\n    b = 2\nc = b", "a"),
        ("if a:\n    b = 1\nelse:\n    c = b", "a b"),
        ("if a:\n    b = 1\nelif c:\n    b = 2\nd = b", "a b c"),
        ("for i in range(a):\n    b = i\n    c = b", "a"),
        ("for i in range(a):\n    b = c\n    c = i", "a c"),
        ("for i in range(a):\n    b = i\nc = b", "a b"),
        ("while a:\n    b = 1\n    c = b + d", "a d"),
        ("a = tl.load(b.to(c), other=float('inf')).dtype", "b c"),
        ("a = max(input, max)", "input max"),
        ('"""Not x_ptr."""\na = 1  # nor BLOCK', ""),
    ],
)
def test_a_name_is_a_parameter_if_some_path_reads_it_before_setting_it(body, expected):
    assert parameters(body) == expected.split()


def test_the_form_of_a_name_gives_its_kind():
    body = "tl.store(y_ptr + x_stride_w * x_stride_c * BLOCK, x_boxes.load([x_stride_n, x_stride_h]), batch)"
    assert completed(body) == textwrap.dedent(
        f"""\
        import triton
        import triton.language as tl


        @triton.jit(do_not_specialize=range(2, 6))  # so that new sizes reuse the binary
        def kernel(
            x_boxes,
            y_ptr,
            batch,
            x_stride_n,
            x_stride_h,
            x_stride_w,
            x_stride_c,
            BLOCK: tl.constexpr,
        ):
            {body}
        """
    )


def test_a_template_can_have_other_integers_specialised():
    assert "do_not_specialize=range(1, 2)" in completed("tl.store(y_ptr, count)")
    assert "@triton.jit\n" in completed("tl.store(y_ptr, count)", "clear")
    assert "do_not_specialize=range(1, 2)" in completed("tl.store(y_ptr, small_stride_c)", "unpool")
