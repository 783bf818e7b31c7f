import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import convgen
from tests.support import tensor

CASES = {
    "strided": ("conv", (1, 2, 5, 4), (2, 2, 3, 2), {"stride": 2, "padding": "same", "flip": True}),
    "reflected": ("conv", (2, 4, 5), (4, 2, 3), {"padding": 2, "padding_mode": "reflect", "groups": 2, "dilation": 2}),
    "depthwise": ("conv", (1, 2, 4, 3), (2, 1, 2, 2), {"padding": "causal", "groups": 2, "activation": "tanh"}),
    "transposed": (
        "conv_transpose",
        (1, 2, 3),
        (2, 2, 3),
        {"stride": 2, "padding": 1, "output_padding": 1, "activation": "gelu"},
    ),
    "four axes": ("conv", (1, 2, 2, 2, 2, 2), (2, 2, 1, 2, 1, 2), {"activation": "elu"}),
}


def inputs(*shapes):
    return [tensor(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("checker", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(("op", "x", "weight", "options"), CASES.values(), ids=CASES)
def test_derivatives_match_finite_differences(checker, op, x, weight, options):
    function = getattr(convgen, op)
    tensors = inputs(x, weight, (x[1],))
    tensors += inputs(function(*tensors, **options).shape)
    assert checker(
        lambda x, w, b, r: function(x, w, b, residual=r, **options), tensors, fast_mode=True, nondet_tol=1e-12
    )


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "hardswish"])
def test_a_recorded_backward_pass_gives_the_same_gradients(activation):
    tensors = inputs((1, 2, 30), (2, 2, 3), (2,))
    plain, recorded = (
        torch.autograd.grad(
            convgen.conv(4 * tensors[0], *tensors[1:], activation=activation).sum(), tensors, create_graph=graph
        )
        for graph in (False, True)
    )
    torch.testing.assert_close(plain, recorded)


def test_a_third_derivative():
    def second(x, weight):
        loss = convgen.conv(x, weight, stride=2, activation="silu").square().sum()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), weight, create_graph=True)[0]

    assert gradcheck(second, inputs((1, 1, 5), (2, 1, 2)), fast_mode=True)


@pytest.mark.parametrize(
    ("wanted", "passes"), [(0, ["forward", "grad_input"]), (1, ["forward", "grad_weight"]), (2, ["forward"])]
)
def test_only_the_needed_gradients_are_computed(wanted, passes):
    tensors = [tensor(1, 2, 5), tensor(2, 2, 3), tensor(2)]
    tensors[wanted].requires_grad_()
    with convgen.trace() as calls:
        convgen.conv_transpose(*tensors).sum().backward()
    assert [call.pass_name for call in calls] == passes and tensors[wanted].grad is not None


@pytest.mark.usefixtures("backend")
def test_the_result_can_be_changed_in_place_and_the_graph_used_twice():
    x, weight = inputs((1, 2, 5), (2, 2, 3))
    with convgen.trace():
        loss = convgen.conv(x, weight).relu_().sum() + convgen.conv_transpose(x, weight, padding=[(0, 1)]).relu_().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))


def test_pytorch_only_allocates_for_generated_kernels():
    tensors, grad = inputs((2, 4, 6, 6), (4, 2, 3, 3), (4,)), tensor(2, 4, 3, 3, dtype=torch.float64)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = convgen.conv(
            *tensors, stride=2, padding=1, padding_mode="reflect", groups=2, flip=True, activation="silu"
        )
        torch.autograd.grad(result, tensors, grad)
    seen = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    # The interpreter itself aliases each argument and copies it back onto itself.
    assert (
        {"new_empty_strided"}
        < seen
        <= {"new_empty", "new_empty_strided", "empty", "empty_strided", "set_", "copy_", "resolve_neg"}
    )
