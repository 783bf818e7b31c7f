"""The operators, by PyTorch's own checks."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import convgen
from convgen.codegen.specs.ops import DENSE_OPS
from tests.support import assert_close, python, tensor

WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
OPTIONS = {op: WINDOW for op in DENSE_OPS if op.endswith("_pool")} | {
    "conv": {"padding": "causal", "activation": "gelu", "groups": 2},
    "conv_transpose": {"stride": 2, "output_size": (9, 7), "padding": 1, "groups": 2},
    "adaptive_avg_pool": {"output_size": 2},
    "adaptive_max_pool": {"output_size": 2, "return_indices": True},
    "max_unpool": {"output_size": 6},
}


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, _types, arguments=(), keys=None):
        if operator.namespace == "convgen":
            self.calls[operator] = arguments
        return operator(*arguments, **keys or {})


def operators_of(op):
    """Each operator that a training step calls, with its arguments."""

    def leaf(*shape):
        return tensor(*shape, dtype=torch.float64, channels_last=len(shape) > 1).abs().requires_grad_()

    x, options = leaf(2, 2, 5, 4), OPTIONS[op]
    if op == "max_unpool":
        options = options | {"indices": torch.arange(20, device=x.device).reshape(5, 4).expand(x.shape)}
    elif op.startswith("conv"):
        options = options | {"weight": leaf(2, 1, 3, 3), "bias": leaf(2)}
        options |= {"prefix": leaf(2, 2, 1, 4), "residual": leaf(2, 2, 5, 4)} if op == "conv" else {}
    with Seen() as seen:
        result = getattr(convgen, op)(x, **options)
        (result[0] if isinstance(result, tuple) else result).sin().sum().backward()
    return seen.calls


@pytest.mark.parametrize("op", DENSE_OPS)
def test_opcheck(op):
    calls = operators_of(op)
    suffixes = ("", "_grad_input", "_grad_weight")[: 2 + op.startswith("conv")]
    assert list(calls) == [getattr(torch.ops.convgen, op + suffix).default for suffix in suffixes]
    for operator, arguments in calls.items():
        tensors = [
            one if one is None else one.detach().requires_grad_(one.is_floating_point()) for one in arguments[:5]
        ]
        torch.library.opcheck(operator, (*tensors, *arguments[5:]))


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (0, lambda x: x[:, :, :4]),
        (1, lambda weight: weight.float()),
        (1, lambda _: None),
        (3, lambda residual: residual[:1]),
        (4, lambda _: None),
        (6, lambda _: [2, 2, 6, 4]),
        (6, lambda _: [2, 2]),
        (7, lambda call: call.replace('"format": 1', '"format": 2')),
        (7, lambda call: call[:-5]),
    ],
)
def test_an_operator_refuses_arguments_that_do_not_belong_together(index, value):
    operator, arguments = next(iter(operators_of("conv").items()))
    with pytest.raises(convgen.SpecError):
        operator(*arguments[:index], value(arguments[index]), *arguments[index + 1 :])


def test_an_operator_checks_the_indices_of_max_unpool():
    operator, (x, indices, *rest) = next(iter(operators_of("max_unpool").items()))
    with pytest.raises(convgen.SpecError, match="index 36 lies outside"):
        operator(x, indices + 17, *rest)


CALL_IN_FORMAT_1 = (
    '{"format": 1, "spec": {"op": "conv", "dims": 1, "kernel_size": 3, "padding": 1, "activation": "relu"}, '
    '"backend": "triton", "channels_last": [], "package": "long_gone"}'
)


def test_a_stored_call_in_format_1_runs_and_follows_autocast():
    x, weight = tensor(1, 2, 5), tensor(3, 2, 3)
    arguments = (x, weight, None, None, None, [1, 2, 5], [1, 3, 5], CALL_IN_FORMAT_1, True, False)
    expected = torch.nn.functional.conv1d(x, weight, padding=1).relu()
    assert_close(torch.ops.convgen.conv(*arguments)[0], expected)
    with torch.autocast(x.device.type, torch.float16):
        assert torch.ops.convgen.conv(*arguments)[0].dtype == torch.float16


@pytest.mark.parametrize("name", ["auto", "triton", "torch"])
def test_fake_tensors_of_a_gpu_need_no_gpu(name):
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode(), convgen.backend(name):
        x, weight = torch.empty(2, 3, 9, 9, device="cuda"), torch.empty(4, 3, 3, 3, device="cuda")
        result = convgen.max_pool(convgen.conv(x, weight, padding=1), 2)
    assert (result.shape, result.device.type) == ((2, 4, 4, 4), "cuda")


def test_importing_and_calling_loads_neither_triton_nor_jinja_nor_dynamo():
    code = """
import sys, torch, convgen
model = convgen.convert(torch.nn.Sequential(torch.nn.Conv1d(2, 2, 3), torch.nn.MaxPool1d(2)))
model(convgen.conv(torch.ones(1, 2, 9), torch.ones(2, 2, 3))).sum().backward()
print([name for name in ("triton", "jinja2", "torch._dynamo") if name in sys.modules])
"""
    assert python("-c", code, CONVGEN_BACKEND="auto").stdout == "[]\n"
