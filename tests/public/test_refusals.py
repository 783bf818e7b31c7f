"""A bad call is a SpecError that names the op, the value and the remedy."""

import pytest
import torch

import convgen
from tests.support import python, tensor


def refusal(op, x=(1, 4, 8, 8), weight=(4, 4, 3, 3), **options):
    x, weight = (tensor(*value) if isinstance(value, tuple) else value for value in (x, weight))
    with pytest.raises(convgen.SpecError) as caught:
        getattr(convgen, op)(x, weight, **options)
    assert str(caught.value).startswith(f"{op}: ")
    return str(caught.value)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"stride": (1, 1, 1)}, "stride = (1, 1, 1) has 3 entries, but there are 2 spatial axes (axes 2 and 3"),
        ({"x": (1, 8, 8, 4), "stride": (2,), "channel_axis": -1}, "axes 1 and 2 of the input"),
        ({"x": (1, 4, 8), "weight": (4, 4, 3), "padding": (1, 2)}, "write [(1, 2)]"),
        ({"stride": 0}, "stride = 0 is not allowed. Use a whole number from 1"),
        ({"stride": 1.0}, "stride = 1.0"),
        ({"stride": True}, "stride = True"),
        ({"dilation": (1, 2**31)}, "dilation[1] = 2147483648"),
        ({"padding": "sme"}, 'Did you mean "same"?'),
        ({"padding": [(1, 2, 3), 0]}, "Use a number, a word or (before, after)"),
        ({"padding": 8, "padding_mode": "reflect"}, "Pad by at most 7"),
        ({"padding": 9, "padding_mode": "circular"}, "Pad by at most 8"),
        ({"padding": -1, "padding_mode": "replicate"}, 'Use "zeros"'),
        ({"padding_mode": "wrap"}, '"zeros", "reflect", "replicate" or "circular"'),
        ({"groups": 3}, "in_channels = 4 cannot be split into groups = 3. Use 1, 2 or 4."),
        ({"x": (2, 1, 32, 100), "weight": (1, 1, 62, 1)}, "axis 2 has 32 cells after padding, the window needs 62"),
        ({"x": (4, 8, 8)}, "x a batch axis"),
        ({"x": (1, 4), "weight": (4, 4)}, "1 to 6 spatial axes"),
        ({"x": (1,) * 9, "weight": (1,) * 9}, "1 to 6 spatial axes"),
        ({"x": (1, 4, 0, 8), "padding": 2}, "Only the batch may be empty"),
        ({"weight": (0, 4, 3, 3)}, "non-empty"),
        ({"channel_axis": 2}, "Use 1 or -1"),
        ({"flip": "yes"}, "Use true or false"),
        ({"activation": "swish"}, 'is not known. Use "silu"'),
        ({"activation": ("relu", 0.1)}, "takes no number"),
        ({"activation": ("elu", float("nan"))}, "finite number"),
        ({"x": [[1.0]]}, "x is a list. Pass a torch.Tensor."),
    ],
)
def test_conv_refuses(options, said):
    assert said in refusal("conv", **options)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"output_padding": 1}, "Use at most 0"),
        ({"output_padding": 1, "stride": 2, "padding": "same"}, "fixes the size"),
        ({"output_size": (19, 17), "stride": 2}, "on axis 2. Use 17 to 18"),
        ({"output_size": 17, "stride": 2, "padding": "same"}, "Use 15 to 16"),
        ({"padding": 5}, "leaves nothing"),
        ({"weight": (2, 4, 3, 3)}, "(in, out / groups, *kernel): use (4, 4, 3, 3)"),
        ({"stride": 2**30}, "past 2147483647"),
    ],
)
def test_conv_transpose_refuses(options, said):
    assert said in refusal("conv_transpose", **options)


def test_tensors_that_do_not_fit_together_are_refused():
    assert "Use (4,)" in refusal("conv", bias=tensor(1))
    assert "Use (1, 4, 6, 6)" in refusal("conv", residual=tensor(1, 4, 1, 1))
    assert "weight has dtype torch.float16" in refusal("conv", weight=tensor(4, 4, 3, 3, dtype=torch.float16))
    assert "Move them to one device" in refusal("conv", bias=torch.empty(4, device="meta"))
    assert "Use float32, float16, bfloat16 or float64" in refusal("conv", x=tensor(1, 4, 8, 8).long())
    assert "not a dense tensor" in refusal("conv", x=tensor(1, 4, 8, 8).to_sparse())


def test_an_accepted_value_does_not_let_its_equal_through():
    convgen.conv(tensor(1, 4, 8, 8), tensor(4, 4, 3, 3), stride=(1, 1))
    assert "stride[0] = True" in refusal("conv", stride=(True, 1))


def test_a_spec_error_is_what_pytorch_users_already_catch():
    assert issubclass(convgen.SpecError, ValueError) and issubclass(convgen.SpecError, RuntimeError)


@pytest.mark.parametrize("variable", ["CONVGEN_BACKEND", "CONVGEN_TUNE"])
def test_an_unknown_setting_is_refused(monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    assert f"{variable} = 'fast' is not known" in refusal("conv")


def test_the_triton_backend_never_falls_back_on_a_cpu():
    code = "import torch, convgen; convgen.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 2))"
    done = python("-c", code, without=["TRITON_INTERPRET"])
    assert "SpecError" in done.stderr and "TRITON_INTERPRET=1" in done.stderr
