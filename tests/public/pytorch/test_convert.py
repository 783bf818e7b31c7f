"""`convert`, `revert` and `override`."""

import copy
import inspect
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import avg_pool1d as imported_pool
from torch.nn.utils import parametrizations, parametrize

import convgen
from tests.support import DEVICE, assert_close, tensor


def pad_and_convolve(x, weight, bias):
    return F.conv1d(F.pad(x, (2, 0)), weight, bias)


class ThroughAHelper(nn.Conv1d):
    """As timm's Conv2dSame."""

    def forward(self, x):
        return pad_and_convolve(x, self.weight, self.bias)


class Standardised(nn.Conv1d):
    """As timm's StdConv2d."""

    def forward(self, x):
        return F.conv1d(x, self.weight - self.weight.mean((1, 2), keepdim=True), self.bias)


class Causal(nn.Conv1d):
    """As the causal layers of diffusers."""

    def forward(self, x, cache=None):
        return super().forward(torch.cat([x[..., :2] if cache is None else cache, x], 2))


class Blur(nn.Module):
    def forward(self, x):
        return self._blur(x)

    def _blur(self, x):
        return torch.conv1d(x, x.new_ones(x.shape[1], 1, 2), groups=x.shape[1])

    def shrink(self, x):
        return imported_pool(x, 2)


class Helpers:
    @staticmethod
    def pool(x):
        return POOLS["mean"](x, 2)


POOLS = {"mean": F.avg_pool1d}


class ThroughAClass(nn.Module):
    def forward(self, x):
        return Helpers.pool(x)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = partial(F.avg_pool1d, kernel_size=2, stride=1)

    def forward(self, x):
        return self.function(x)


class Indices(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.unpool = nn.MaxPool1d(2, return_indices=True), nn.MaxUnpool1d(2)

    def forward(self, x):
        return self.unpool(*self.pool(x))


LAYERS = {
    "plain": (lambda: nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular"), ["conv"]),
    "transposed": (lambda: nn.ConvTranspose1d(2, 3, 3, 2, output_padding=1), ["conv_transpose"]),
    "helper": (lambda: ThroughAHelper(2, 3, 3), ["conv"]),
    "standardised": (lambda: Standardised(2, 3, 3), ["conv"]),
    "causal": (lambda: Causal(2, 3, 3), ["conv"]),
    "weight norm": (lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), ["conv"]),
    "blur": (Blur, ["conv"]),
    "holder": (Holder, ["avg_pool"]),
    "class": (ThroughAClass, ["avg_pool"]),
    "indices": (Indices, ["max_pool", "max_unpool"]),
    "pools": (
        lambda: nn.Sequential(nn.AvgPool1d(2, 1), nn.LPPool1d(2, 2), nn.AdaptiveMaxPool1d(3), nn.AdaptiveAvgPool1d(2)),
        ["avg_pool", "lp_pool", "adaptive_max_pool", "adaptive_avg_pool"],
    ),
    "convgen's own": (lambda: convgen.nn.Conv1d(2, 3, 3), ["conv"]),
}


def forward_ops(function, *arguments, backend="triton"):
    with convgen.trace() as calls:
        result = function(*arguments)
    assert {call.backend for call in calls} <= {backend}
    return result, [call.op for call in calls if call.pass_name == "forward"]


@pytest.mark.parametrize("name", LAYERS)
def test_a_converted_layer_gives_the_same_through_convgen(name, backend):
    make, ops = LAYERS[name]
    model, x = make().to(DEVICE), tensor(2, 2, 9).requires_grad_()
    leaves, keys, kinds = [x, *model.parameters()], list(model.state_dict()), list(map(type, model.modules()))
    expected, attributes = model(x), [set(vars(module)) for module in model.modules()]
    signature = inspect.signature(model.forward)

    assert convgen.convert(convgen.convert(model)) is model
    result, seen = forward_ops(model, x, backend=backend)
    assert seen == ops
    assert_close(result, expected)
    for got, wanted in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (result, expected)), strict=True):
        assert_close(got, wanted)
    assert (list(model.state_dict()), list(map(type, model.modules()))) == (keys, kinds)
    assert inspect.signature(model.forward) == signature
    with convgen.override():
        assert forward_ops(model, x, backend=backend)[1] == ops

    assert convgen.revert(model) is model
    assert [set(vars(module)) for module in model.modules()] == attributes


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "weight norm"])  # which PyTorch cannot pickle
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "replica"])
def test_a_copy_is_converted_and_uses_its_own_parameters(name, how):
    model, x = convgen.convert(LAYERS[name][0]().to(DEVICE)), tensor(2, 2, 9)
    expected = model(x)
    if how == "pickle":
        torch.save(model, file := io.BytesIO())
        twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    else:
        twin = copy.deepcopy(model) if how == "deepcopy" else model._replicate_for_data_parallel()
        for key, parameter in model.named_parameters() if how == "replica" else ():
            setattr(twin, key, parameter.clone())
    for parameter in model.parameters():
        parameter.data.zero_()
    result, seen = forward_ops(twin, x)
    assert seen == LAYERS[name][1]
    assert_close(result, expected)


@pytest.mark.parametrize(
    ("name", "source"),
    [(name, "converted") for name in LAYERS if name != "weight norm"]  # which PyTorch cannot copy
    + [(name, source) for name in ("plain", "helper") for source in ("deepcopy", "pickle", "copy")],
)
def test_a_shallow_copy_runs_itself_and_reverts_alone(name, source, backend):
    make, ops = LAYERS[name]
    model, x = convgen.convert(make().to(DEVICE)), tensor(2, 2, 9)
    if source != "converted":
        model = pickle.loads(pickle.dumps(model)) if source == "pickle" else getattr(copy, source)(model)
    twin, other, expected = copy.copy(model), make().to(DEVICE), model(x)
    assert all(one is own for one, own in zip(twin.parameters(), model.parameters(), strict=True))
    # A shallow copy shares the dictionaries that hold these.
    twin._parameters, twin._modules = other._parameters, convgen.convert(copy.deepcopy(other))._modules
    if name == "holder":
        twin.function = other.function = partial(F.avg_pool1d, kernel_size=3)
    result, seen = forward_ops(twin, x, backend=backend)
    assert seen == ops
    assert_close(result, other(x))
    convgen.revert(twin)
    result, seen = forward_ops(model, x, backend=backend)
    assert seen == ops and torch.equal(result, expected)


def test_a_shallow_copy_follows_its_own_settings_in_every_method():
    layer, x = convgen.convert(nn.Conv1d(2, 2, 3, device=DEVICE)), tensor(1, 2, 9)
    twin = copy.copy(layer)
    twin.stride = (2,)
    assert (twin(x).shape[2], torch.jit.script(twin)(x).shape[2], layer(x).shape[2]) == (4, 4, 7)
    assert (blur := copy.copy(convgen.convert(Blur()))).shrink.__self__ is blur


def test_a_copy_of_a_layer_that_was_patched_before_convert_stays_converted():
    layer, x = nn.Conv1d(2, 2, 3, device=DEVICE), tensor(1, 2, 9)
    layer.forward = partial(Standardised.forward, layer)
    expected = layer(x)
    convgen.convert(layer)
    for twin in (copy.copy(layer), copy.deepcopy(layer), *pickle.loads(pickle.dumps([layer.forward, layer]))):
        result, ops = forward_ops(twin, x)
        assert ops == ["conv"]
        assert_close(result, expected)


class OwnState(nn.Conv1d):
    def __getstate__(self):
        return dict(vars(self)), "a version"

    def __setstate__(self, state):
        vars(self).update(state[0])


@pytest.mark.parametrize("make", [lambda: OwnState(2, 2, 3), lambda: torch.fx.symbolic_trace(Standardised(2, 2, 3))])
def test_a_class_that_pickles_in_its_own_way_stays_converted(make):
    model, x = convgen.convert(make().to(DEVICE)), tensor(1, 2, 9)
    result, ops = forward_ops(pickle.loads(pickle.dumps(model)), x)
    assert ops == ["conv"] and torch.equal(result, model(x))


def test_a_copy_that_was_made_by_hand_runs_itself_once_it_is_converted_again():
    layer, twin = convgen.convert(nn.Conv1d(2, 2, 3, device=DEVICE)), object.__new__(nn.Conv1d)
    vars(twin).update(vars(layer), stride=(2,))
    assert [convgen.convert(one)(tensor(1, 2, 9)).shape[2] for one in (twin, layer)] == [4, 7]


def test_lazy_layers_tied_weights_hooks_and_later_parametrizations_keep_working():
    first, second, seen = nn.LazyConv1d(2, 3, device=DEVICE), nn.Conv1d(2, 2, 3, device=DEVICE), []
    second.register_forward_hook(lambda _, __, y: seen.append(y) or y * 2)
    model, x = convgen.convert(nn.Sequential(first, second, second)), tensor(1, 2, 9)
    assert forward_ops(model, x)[1] == ["conv"] * 3 and type(first) is nn.Conv1d and len(seen) == 2
    first.weight = second.weight
    parametrize.register_parametrization(second, "bias", nn.Tanh())
    result, ops = forward_ops(model, x)
    assert ops == ["conv"] * 3
    expected = convgen.revert(model)(x)
    assert_close(*(torch.autograd.grad(y.sum(), first.weight)[0] for y in (result, expected)))


def test_a_method_other_than_forward_is_rerouted_and_one_that_needs_nothing_is_left():
    model = convgen.convert(nn.Sequential(Blur(), nn.Linear(2, 2), nn.ReLU()))
    assert forward_ops(model[0].shrink, tensor(1, 2, 8))[1] == ["avg_pool"]
    assert ["forward" in vars(module) for module in model.modules()] == [False, True, False, False]


def test_another_librarys_wrapper_stays_whether_it_came_before_or_after():
    def wrap(layer):
        layer.moved = layer.forward
        layer.forward = lambda x: layer.moved(x) + 1

    x = tensor(1, 2, 8)
    for order in ((wrap, convgen.convert), (convgen.convert, wrap)):
        layer = nn.Conv1d(2, 2, 3, device=DEVICE)
        expected = layer(x) + 1
        for step in order:
            step(layer)
        for ops in (["conv"], []):
            result, seen = forward_ops(layer, x)
            assert seen == ops
            assert_close(result, expected)
            convgen.revert(layer)


def test_what_convgen_cannot_run_goes_to_pytorch_and_the_trace_says_why():
    layer = convgen.convert(nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect", dtype=torch.complex64))
    x, empty = torch.randn(1, 2, 5, dtype=torch.complex64), torch.ones(0, 2, 0)
    with convgen.backend("auto"), convgen.override(), convgen.trace() as calls:
        result = layer(x)
        assert F.conv1d(empty, torch.ones(2, 2, 1), padding=1).shape == (0, 2, 2)
    assert torch.equal(result, convgen.revert(layer)(x))
    assert [(call.op, call.backend) for call in calls] == [("conv", "torch")] * 2
    assert "complex64" in calls[0].reason and "empty spatial axis" in calls[1].reason
    with convgen.override(), pytest.raises(convgen.SpecError, match="empty spatial axis"):
        F.conv1d(empty, torch.ones(2, 2, 1), padding=1)


@pytest.mark.parametrize("name", ["auto", "triton"])
def test_what_pytorch_refuses_is_still_refused(name):
    with convgen.backend(name), pytest.raises(RuntimeError, match="channels"):
        convgen.convert(nn.Conv1d(3, 2, 3, device=DEVICE))(tensor(1, 2, 5))


def test_override_reaches_every_spelling_and_ends_with_its_block():
    x = tensor(1, 2, 8)
    calls = [
        lambda: F.max_pool1d_with_indices(x, 2)[1],
        lambda: torch.max_pool1d(x, [2]),
        lambda: torch.max_pool1d_with_indices(x, 2)[1],
        lambda: torch.adaptive_max_pool1d(x, 3)[1],
        lambda: F.adaptive_max_pool1d(x, 3, return_indices=True)[1],
        lambda: F.conv_transpose1d(input=x, weight=x.new_ones(2, 1, 2), dilation=2),
    ]
    for call in calls:
        with convgen.override(), convgen.override():
            result, ops = forward_ops(call)
        expected, none = forward_ops(call)
        assert len(ops) == 1 and not none
        torch.testing.assert_close(result, expected)


def test_the_tuners_reference_is_not_rerouted(scripted):
    with convgen.override(), convgen.trace() as calls:
        convgen.conv(tensor(1, 5, 70), tensor(20, 5, 3))
    assert [call.choice for call in calls] == ["tuned"] and scripted.timed


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("what", ["instance", "class", "padding"])
def test_a_patched_layer_keeps_its_patch(monkeypatch, what, first):
    def tiling(_layer, x, weight, bias):
        return F.conv1d(F.pad(x, (2, 0), "circular"), weight, bias)

    def patch(layer):
        if what == "padding":
            layer._reversed_padding_repeated_twice = (2, 0)
        else:
            target, method = (layer, partial(tiling, layer)) if what == "instance" else (nn.Conv1d, tiling)
            monkeypatch.setattr(target, "_conv_forward", method)

    layer, x = nn.Conv1d(2, 2, 3, padding=1, padding_mode="circular", device=DEVICE), tensor(1, 2, 8)
    for step in (patch, convgen.convert) if first else (convgen.convert, patch):
        step(layer)
    result, ops = forward_ops(layer, x)
    assert ops == ["conv"]
    assert_close(result, tiling(layer, x, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("script", "size"), [(torch.jit.script, 2), (lambda model: torch.jit.trace(model, tensor(1, 2, 6, 6)), (None, 2))]
)
def test_torchscript_takes_a_converted_model_at_any_size(script, size):
    model, x = nn.Sequential(nn.Conv2d(2, 2, 3), nn.AdaptiveAvgPool2d(size)).to(DEVICE), tensor(3, 2, 9, 7)
    with convgen.backend("auto"):
        scripted = script(convgen.convert(model))
    result, ops = forward_ops(model, x)
    assert ops == ["conv", "adaptive_avg_pool"]
    assert_close(scripted(x), result)


def test_torch_fx_traces_a_converted_model():
    model, x = convgen.convert(nn.Sequential(Standardised(2, 2, 3), nn.Conv1d(2, 2, 3)).to(DEVICE)), tensor(1, 2, 8)
    assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_only_a_module_that_is_python_can_be_converted():
    model = nn.Sequential(nn.Conv1d(2, 2, 3), torch.jit.script(nn.Conv1d(2, 2, 3)))
    with pytest.raises(convgen.SpecError, match="1 is TorchScript"):
        convgen.convert(model)
    assert "forward" not in vars(model[0])
    with pytest.raises(convgen.SpecError, match="is a function"):
        convgen.convert(lambda x: x)


def test_channels_last_moves_the_weights_of_every_rank_and_changes_no_value():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 3, 2))
    layers = [nn.Conv1d(2, 3, 2), normed, nn.ConvTranspose3d(2, 3, 1), convgen.nn.Conv(2, 3, 2, dims=4)]
    model = nn.ModuleList([*layers, nn.Bilinear(2, 3, 4)]).to(DEVICE)
    inputs = [tensor(2, 2, *[3] * dims) for dims in (1, 2, 3, 4)]
    expected, parameters = [layer(x) for layer, x in zip(layers, inputs, strict=True)], list(model.parameters())
    assert convgen.convert(model, channels_last=True) is model
    assert all(one is other for one, other in zip(model.parameters(), parameters, strict=True))
    moved = [layers[0].weight, normed.parametrizations.weight.original1, layers[2].weight, layers[3].weight]
    assert [weight.stride(1) for weight in moved] == [1] * 4 and model[-1].weight.is_contiguous()
    results = [layer(x) for layer, x in zip(layers, inputs, strict=True)]
    assert [result.stride(1) for result in results[2:]] == [1, 1]
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)


def test_channels_last_refuses_a_lazy_layer_before_it_changes_anything():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.LazyConv2d(3, 2))
    with pytest.raises(convgen.SpecError, match="after its lazy layers have run once"):
        convgen.convert(model, channels_last=True)
    assert model[0].weight.is_contiguous() and "forward" not in vars(model[0])
