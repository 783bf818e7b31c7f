"""`torch.compile`."""

import copy
from types import MethodType

import pytest
import torch
from torch import nn

import convgen
from convgen.runtime.package import BoundOp
from tests import scripted as scripts
from tests.public.pytorch.compiling import Graphs, assert_same_step, changes_parity, small_model, wide
from tests.support import DEVICE, assert_close, tensor

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def network(x, weight, bias, up):
    y = convgen.conv(x, weight, bias, stride=2, padding="same", activation=("leaky_relu", 0.2))
    y = convgen.conv_transpose(y, up, stride=2, padding=1, output_size=x.shape[2:])
    peaks, indices = convgen.functional.max_pool2d(y, 2, ceil_mode=True, return_indices=True)
    y = convgen.functional.max_unpool2d(peaks, indices, 2, output_size=y.shape)
    return convgen.adaptive_avg_pool(convgen.lp_pool(convgen.max_pool(y, 3, stride=1), 2), (None, 1))


def test_one_graph_serves_every_size(backend):
    graphs, tensors = Graphs(), (wide(4, 3, 3, 3), wide(4), wide(4, 2, 3, 3))
    compiled = torch.compile(network, backend=graphs, fullgraph=True, dynamic=True)
    odd = changes_parity(backend)
    for shape in [(5, 3, 9, 12), (3, 3, 13 + odd, 10 + odd), (2, 3, 11 - odd, 10)]:
        assert_same_step(compiled, network, wide(*shape), *tensors)
    assert graphs.compiles == 1
    assert bool(graphs.operators("convgen")) == (backend == "triton") != bool(graphs.operators("aten.convolution"))


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_converted_model_compiles_whole_and_runs_generated_kernels(compiler):
    model = small_model()
    x, parameters = wide(2, 3, 6, 6, channels_last=True), list(model.parameters())
    expected = torch.autograd.grad(model(x).sin().sum(), parameters)
    compiled = torch.compile(convgen.convert(model), backend=compiler, fullgraph=True)
    with convgen.trace() as calls:
        got = torch.autograd.grad(compiled(x).sin().sum(), parameters)
    assert [call.backend for call in calls] == ["triton"] * 10
    for one, wanted in zip(got, expected, strict=True):
        assert_close(one, wanted)


def test_compiled_code_follows_the_backend_a_trace_and_revert():
    model = convgen.convert(small_model())
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), wide(1, 3, 4, 4)
    with convgen.backend("torch"):
        compiled(x)
    for name in ("torch", "triton", "torch"):
        with convgen.backend(name), convgen.trace() as calls:
            compiled(x)
        assert [call.backend for call in calls] == [name] * 4
    convgen.revert(model)
    with convgen.trace() as calls:
        compiled(x)
    assert not calls


def patched(layer):
    layer.forward = MethodType(type(layer).forward, layer)
    return layer


COMPILES = {
    "the module": lambda layer, **keys: torch.compile(convgen.convert(layer), **keys),
    "its forward": lambda layer, **keys: torch.compile(convgen.convert(layer).forward, **keys),
    "in place": lambda layer, **keys: convgen.convert(layer).compile(**keys) or layer,
    "a patched one": lambda layer, **keys: torch.compile(convgen.convert(patched(layer)), **keys),
    "a copy": lambda layer, **keys: torch.compile(copy.deepcopy(convgen.convert(layer)), **keys),
}


@pytest.mark.parametrize(
    ("how", "backend"), [("the module", "auto"), ("the module", "torch"), *((how, "triton") for how in COMPILES)]
)
def test_converted_classes_do_not_share_a_recompile_limit(how, backend, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", backend)
    x, classes = wide(1, 2, 5), 12 if how == "the module" else 3
    with torch._dynamo.config.patch(recompile_limit=8 if classes == 12 else 2):
        for index in range(classes):
            source = f"def forward(self, x): return F.conv1d(x, self.weight, self.bias) + {index}"
            exec(source, globals(), methods := {})
            layer = type("Layer", (nn.Conv1d,), methods)(2, 2, 3).to(DEVICE, torch.float64)
            expected, compiled = layer(x), COMPILES[how](layer, backend="eager", fullgraph=True)
            with convgen.trace() as calls:
                assert_close(compiled(x), expected)
            assert [call.backend == "triton" for call in calls] == [backend == "triton"]


@pytest.mark.parametrize("make", [lambda: nn.Conv1d(2, 2, 3), lambda: nn.AvgPool1d(2)])
def test_converted_layers_of_one_class_share_a_graph(make):
    graphs, x = Graphs(), wide(1, 2, 5)
    for _ in range(3):
        layer = make().to(DEVICE, torch.float64)
        expected = layer(x)
        assert_close(torch.compile(convgen.convert(layer), backend=graphs, fullgraph=True)(x), expected)
    assert graphs.compiles == 1


@pytest.mark.parametrize("what", ["instance", "class", "forward"])
def test_compiled_code_follows_a_patch_that_came_after_convert(monkeypatch, what):
    def doubled(layer, x, *_):
        return 2 * F.conv1d(x, layer.weight, layer.bias)

    layer, x = convgen.convert(nn.Conv1d(2, 2, 3).to(DEVICE, torch.float64)), wide(1, 2, 5)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    if what == "instance":  # Dynamo does not watch a class's methods
        compiled(x)
        layer._conv_forward = MethodType(doubled, layer)
    else:
        monkeypatch.setattr(nn.Conv1d, "forward" if what == "forward" else "_conv_forward", doubled)
    assert_close(compiled(x), doubled(layer, x))


def test_override_and_built_ops_join_the_graph():
    op, weight = BoundOp(convgen.Spec(dims=1, kernel_size=3, activation="relu")), wide(2, 2, 3)
    compiled = torch.compile(lambda x: F.avg_pool1d(op(x, weight), 2), backend="aot_eager", fullgraph=True)
    with convgen.override(), convgen.trace() as calls:
        result = compiled(x := wide(1, 2, 8))
    assert [(call.op, call.backend) for call in calls] == [("conv", "triton"), ("avg_pool", "triton")]
    assert_close(result, F.avg_pool1d(F.conv1d(x, weight).relu(), 2))


def test_arguments_that_no_graph_can_hold_still_run():
    class Two:
        def __index__(self):
            return 2

    x = wide(1, 2, 8)
    assert_close(torch.compile(lambda x: convgen.max_pool(x, Two()), backend="eager")(x), F.max_pool1d(x, 2))


def test_a_compiled_training_step_does_not_trace_into_the_backward_pass():
    def step(x, weight):
        convgen.conv(x, weight, activation="relu").sum().backward()

    x, weight = wide(1, 2, 8), wide(2, 2, 3)
    torch.compile(step, backend="eager")(x, weight)
    assert_close(weight.grad, torch.autograd.grad(F.conv1d(x, weight).relu().sum(), weight)[0])


def test_autocast_reaches_into_the_graph():
    x, weight = tensor(1, 2, 8), tensor(2, 2, 3).requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        result = torch.compile(convgen.conv, backend="aot_eager", fullgraph=True)(x, weight)
    assert result.dtype == torch.bfloat16
    assert_close(result, F.conv1d(x.double(), weight.double()))
    assert torch.autograd.grad(result.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("winners", "theirs", "ours"),
    [
        ([9.0, 9.0, 9.0], ["convolution", "convolution_backward", "convolution_backward"], []),
        ([9.0, 9.0, 1.0], ["convolution", "convolution_backward"], ["conv_grad_weight"]),
        ([], [], ["conv", "conv_grad_input", "conv_grad_weight"]),
    ],
)
def test_inductor_sees_its_own_operator_for_each_pass_that_pytorch_won(scripted, monkeypatch, winners, theirs, ours):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    tensors, scripted.winners = (wide(1, 3, 20), wide(4, 3, 3)), list(winners)
    if winners:  # else the race is still open, and runs inside the operator
        convgen.conv(*tensors).sin().sum().backward()
    scripts.forget()
    graphs = Graphs()
    assert_same_step(torch.compile(convgen.conv, backend=graphs, fullgraph=True), F.conv1d, *tensors)
    assert [name.split(".")[1] for name in graphs.operators("aten.convolution")] == theirs
    assert [name.split(".")[1] for name in graphs.operators("convgen")] == ours
    assert scripted.timed


def test_a_max_pool_whose_passes_have_different_winners_compiles(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    x, scripted.winners = wide(1, 3, 20), [9.0, 1.0]
    for _ in ("the race is open", "it is settled"):
        torch.compiler.reset()
        compiled = torch.compile(lambda x: convgen.max_pool(x, 3), backend="aot_eager", fullgraph=True)
        assert_same_step(compiled, lambda x: F.max_pool1d(x, 3), x)
