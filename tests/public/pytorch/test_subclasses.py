"""Tensor subclasses that have a convolution or a pool of their own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils._pytree import tree_map_only

import convgen
from convgen.runtime.package import BoundOp
from tests.support import DEVICE, assert_close, tensor


@pytest.fixture(autouse=True, params=["auto", "triton", "torch"])
def backend(request, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setenv("CONVGEN_BACKEND", request.param)
    return request.param


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func in (F.conv2d, F.avg_pool2d) else result


class Tripling(torch.Tensor):
    """It wraps a tensor, and sees only operators."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda one: one.inner, args), **kwargs or {})
        return result * 3 if func is torch.ops.aten.convolution.default else result


class OwnForward(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight, self.bias)


def with_tensors(layer, weight, bias):
    del layer.weight, layer.bias
    layer.weight, layer.bias = weight, bias
    return layer


def overridden(x, weight, bias):
    with convgen.override():
        return F.conv2d(x, weight, bias)


BUILT = BoundOp(convgen.Spec(dims=2, kernel_size=3, bias=True))
WAYS = {
    "converted": lambda *tensors: with_tensors(convgen.convert(nn.Conv2d(2, 3, 3)), *tensors),
    "its own forward": lambda *tensors: with_tensors(convgen.convert(OwnForward(2, 3, 3)), *tensors),
    "convgen.nn": lambda *tensors: with_tensors(convgen.nn.Conv2d(2, 3, 3), *tensors),
    "override": lambda *tensors: lambda x: overridden(x, *tensors),
    "functional": lambda *tensors: lambda x: convgen.functional.conv2d(x, *tensors),
    "conv": lambda *tensors: lambda x: convgen.conv(x, *tensors),
    "built": lambda weight, bias: lambda x: BUILT(x, weight, bias=bias),
}


def operands():
    return [tensor(*shape).requires_grad_() for shape in ((1, 2, 4, 4), (3, 2, 3, 3), (3,))]


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "bias"])
@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_a_subclass_overrides_is_honoured_once(way, which, backend):
    leaves = operands()
    x, *others = (one.as_subclass(Doubling) if index == which else one for index, one in enumerate(leaves))
    expected, run = 2 * F.conv2d(*leaves), WAYS[way](*others)
    for _ in ("the first call", "a remembered one"):
        with convgen.trace() as calls:
            result = run(x)
        assert type(result) is Doubling
        assert_close(result, expected)
        assert [call.backend == "triton" for call in calls] == [backend == "triton"]
    for got, wanted in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (result, expected)), strict=True):
        assert_close(got, wanted)


def as_traced(graph, _):
    """The graph already holds what the subclass does. PyTorch's own backends fail on it, or would ask it again."""
    return lambda *inputs: graph(*(one.as_subclass(torch.Tensor) for one in inputs))


@pytest.mark.parametrize("way", ["converted", "its own forward", "convgen.nn", "conv"])
def test_compiled_code_honours_it_too(way, backend):
    x, weight, bias = (one.detach() for one in operands())
    run = WAYS[way](weight.as_subclass(Doubling), bias)
    whole = way != "conv"
    with convgen.trace() as calls:
        assert_close(torch.compile(run, backend=as_traced, fullgraph=whole)(x), 2 * F.conv2d(x, weight, bias))
    assert [call.backend == "triton" for call in calls] == [backend == "triton"]


def test_fusion_leaves_a_subclass_its_convolution():
    x, weight, bias = (one.detach() for one in operands())
    compiled = torch.compile(lambda *given: F.conv2d(*given).relu(), backend=convgen.fusing(as_traced), fullgraph=True)
    assert_close(compiled(x, weight.as_subclass(Doubling), bias), 2 * F.conv2d(x, weight, bias).relu())


def test_a_pool_that_a_subclass_overrides_is_honoured():
    x = tensor(1, 2, 4, 4)
    for pool in (convgen.convert(nn.AvgPool2d(2)), convgen.nn.AvgPool2d(2), lambda x: convgen.avg_pool(x, 2)):
        assert_close(pool(x.as_subclass(Doubling)), 2 * F.avg_pool2d(x, 2))


def test_an_override_does_not_reach_the_gradient_of_another_function(scripted):
    x, weight = tensor(1, 2, 4, 4).requires_grad_(), tensor(2, 3, 3, 3)
    scripted.torch_seconds = 0.1  # PyTorch wins the input's gradient, which is a convolution
    result = convgen.conv_transpose(x, weight.as_subclass(Doubling)).as_subclass(torch.Tensor)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x)[0] for y in (result, F.conv_transpose2d(x, weight))))


@pytest.mark.parametrize("way", WAYS)
def test_an_operator_that_a_subclass_overrides_is_honoured(way):
    x, weight, bias = (one.detach() for one in operands())
    with convgen.trace() as calls:
        assert_close(WAYS[way](Tripling(weight), bias)(x), 3 * F.conv2d(x, weight, bias))
    assert [(call.backend, "Tripling" in call.reason) for call in calls] == [("torch", True)]


LAYERS = {
    "plain": lambda module: module.Conv2d(2, 3, 3),
    "a padding mode": lambda module: module.Conv2d(2, 4, 3, padding=1, padding_mode="reflect", groups=2, bias=False),
    "same": lambda module: module.Conv2d(2, 3, 2, padding="same"),
    "several": lambda module: nn.Sequential(module.Conv2d(2, 3, 3, 2, 1), module.MaxPool2d(2), OwnForward(3, 2, 1)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("module", [nn, convgen.nn], ids=["converted", "convgen.nn"])
@pytest.mark.parametrize("name", LAYERS)
def test_per_sample_gradients_are_the_unconverted_layers(name, module):
    theirs, ours, x = LAYERS[name](nn).to(DEVICE), LAYERS[name](module).to(DEVICE), tensor(3, 2, 5, 5)
    ours.load_state_dict(theirs.state_dict())
    for model in (theirs, convgen.convert(ours)):
        call_for_per_sample_grads(model)(x).sin().sum().backward()
    for got, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(got.grad_sample, wanted.grad_sample)


class Forgetful(torch.Tensor):
    """Its results are plain tensors, so a cast would lose its rule."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return result * 2 if func is F.conv2d else result


@pytest.mark.parametrize("autocast", [False, True], ids=["16 bits", "autocast"])
def test_no_cast_comes_before_a_subclass_sees_the_call(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    x = torch.ones(2, 1, 1, 3, dtype=dtype, device=DEVICE)
    layer = convgen.nn.Conv1d(1, 1, 3, padding="causal", bias=False).to(DEVICE, dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
        result = convgen.conv(x, x[:1].as_subclass(Forgetful))
        call_for_per_sample_grads(layer)(x[:, 0]).sum().backward()
    assert (result.dtype, result.flatten().tolist()) == (torch.bfloat16, [6, 6])
    assert layer.weight.grad_sample.flatten().tolist() == [1, 2, 3] * 2
