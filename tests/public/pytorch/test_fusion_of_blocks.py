"""`convgen.fusing` on whole blocks: norms, gates, upsampling, crops and the layout between layers."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convgen
from convgen.cli import main
from convgen.fusion import leftovers
from tests.public.pytorch.compiling import wide
from tests.support import DEVICE, assert_close

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Block(nn.Module):
    """Two convolutions, and the layers that `body` may use between them."""

    def __init__(self, body):
        super().__init__()
        self.body, self.first, self.second = body, nn.Conv2d(3, 8, 2), nn.Conv2d(8, 4, 2, padding=1)
        self.batch, self.group, self.layer = nn.BatchNorm2d(8), nn.GroupNorm(2, 8), nn.LayerNorm(8)
        self.up, self.gate = nn.ConvTranspose2d(8, 4, 3, 2), nn.Conv2d(8, 8, 1)
        for norm in (self.batch, self.group, self.layer):
            nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)

    def forward(self, x):
        return self.body(self, self.first(x))


def step(model, run, x):
    """The results, every gradient, and the buffers afterwards."""
    results = run(x)
    results = results if isinstance(results, tuple) else (results,)
    leaves = [x, *model.parameters()]
    grads = (
        torch.autograd.grad(sum(one.sin().sum() for one in results), leaves, allow_unused=True)
        if torch.is_grad_enabled()
        else ()
    )
    return [*results, *(one for one in grads if one is not None), *model.buffers()], [one.stride() for one in results]


def fused(body, backend="aot_eager", dynamic=False):
    """Checks a step against PyTorch's. Returns the operators that were left, and the convolutions' specs."""
    theirs, x, left = Block(body).to(DEVICE, torch.float64), wide(2, 3, 4, 5), []
    ours = copy.deepcopy(theirs)

    def noting(graph, inputs):
        left.extend(leftovers.of(graph.graph))
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    with convgen.trace() as calls:
        found, strides = step(
            ours, torch.compile(ours, backend=convgen.fusing(noting), fullgraph=True, dynamic=dynamic), x
        )
    expected, wanted = step(theirs, theirs, x)
    # Together, since the gradient of a bias before a norm is zero.
    assert [one.shape for one in found] == [one.shape for one in expected]
    assert_close(*(torch.cat([one.flatten().double() for one in tensors]) for tensors in (found, expected)))
    assert strides == wanted
    return [one.operator for one in left], [call.spec for call in calls if call.pass_name == "forward"]


def over_channels(norm):
    return lambda m, y: m.second(norm(m, y.permute(0, 2, 3, 1)).permute(0, 3, 1, 2))


def squeezed(m, y, pool=lambda y: y.mean((2, 3), keepdim=True)):
    return m.second(y * m.gate(pool(y)).sigmoid())


# With the moments of the first convolution.
WHOLLY_FUSED = {
    "batch norm": (lambda m, y: m.second(m.batch(y).relu_()), "batch"),
    "group norm": (lambda m, y: m.second(F.silu(m.group(y / 1.0))), "instance"),
    "instance norm": (lambda m, y: m.second(F.leaky_relu(F.instance_norm(y), 0.2)), "instance"),
    "a gate": (lambda m, y: squeezed(m, F.silu(y)), "instance"),
    "a gate from a pool": (lambda m, y: squeezed(m, y, nn.AdaptiveAvgPool2d(1)), "instance"),
    "a gate after a norm": (lambda m, y: squeezed(m, F.silu(m.batch(y), inplace=True)), "batch"),
    "a norm, an upsampling and a pad": (
        lambda m, y: m.second(F.pad(F.interpolate(m.group(y).tanh(), scale_factor=(2, 3)), (1, 0, 0, 2))),
        "instance",
    ),
    "an upsampling to a size": (lambda m, y: m.second(F.interpolate(y.clone(), (6, 4), mode="nearest-exact")), None),
    "layer norm": (over_channels(lambda m, y: m.layer(y)), None),
    "rms norm": (over_channels(lambda m, y: F.rms_norm(y, (8,), m.layer.weight)), None),
    "unit length": (lambda m, y: m.second(F.silu(F.normalize(y, dim=1) * 3 * m.layer.weight.view(8, 1, 1))), None),
    "rms norm by hand": (lambda m, y: m.second(y * (y.pow(2).mean(1, keepdim=True) + 1e-3).rsqrt()), None),
    "idle reshapes": (lambda m, y: m.second(y.reshape(y.shape).sin().view(2, 8, 3, 4)) + m.second(y), None),
    "a branch": (lambda m, y: m.second(F.elu(y)) + m.second(y), None),
    "a crop": (lambda m, y: m.up(y)[..., 1:-2, :7].sin(), None),
    "a pad before a max pool": (lambda _, y: F.max_pool2d(F.pad(y, (0, 1, 1, 2), value=-torch.inf), 3, 2), None),
    "a pad before an average": (lambda _, y: F.avg_pool2d(F.pad(y, (0, 1, 0, 1)), 2, 1, 1), None),
}


@pytest.mark.parametrize("name", WHOLLY_FUSED)
def test_a_block_writes_no_activation_outside_its_layers(name):
    body, moments = WHOLLY_FUSED[name]
    left, specs = fused(body)
    assert left == [] and specs[0].moments == moments


@pytest.mark.parametrize("name", ["batch norm", "a norm, an upsampling and a pad", "a gate"])
def test_it_does_for_any_size(name):
    assert fused(WHOLLY_FUSED[name][0], dynamic=True)[0] == []


def test_a_layers_own_numbers_fold_for_any_size():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.LeakyReLU(0.3)).to(DEVICE).eval(), wide(2, 2, 5)
    compiled = torch.compile(model.double(), backend=convgen.fusing("aot_eager"), dynamic=True)
    for slope in (0.3, 0.6):
        model[2].negative_slope = slope
        with convgen.trace() as calls:
            assert_close(compiled(x), model(x))
        assert calls[0].spec.activation.parameter == slope


def test_a_layer_norm_whose_shape_is_a_node():
    assert fused(lambda m, y: over_channels(lambda _, z: F.layer_norm(z, y.shape[1:2]))(m, y), dynamic=True)[0] == []


def test_an_input_that_is_only_divided_may_be_overwritten_later():
    x, weight = wide(2, 2, 5) * 1, wide(2, 2, 1)
    y = torch.compile(lambda x: F.conv1d(x / 2, weight), backend=convgen.fusing("eager"))(x)
    expected = x.detach().sum((0, 2)).expand(2, 2)[..., None] / 2
    x.add_(1)
    assert_close(torch.autograd.grad(y.sum(), weight)[0], expected)


def test_a_norm_that_no_prologue_takes_still_gets_its_statistics_from_the_kernel():
    left, specs = fused(lambda m, y: (m.batch(y) + 1).relu())
    assert left == ["batch_norm", "add", "relu"] and specs[0].moments == "batch"


def overwritten(m, y):
    with torch.no_grad():
        normal = m.group(y)
    return m.second(normal), y.mul_(2)


def changed_between(m, y):
    with torch.no_grad():
        before = F.silu(y)
        y.add_(1)
    return m.second(before), y * 1


def changed_in_place_and_read(m, y):
    doubled = y * 2
    doubled.relu_()
    return m.second(doubled) + m.second(y)


def mean_changed(m, y):
    return m.second(y * y.mean((-1, -2))[..., None, None].mul_(3))


def changed_through_a_view(m, y):
    flat = y.view(2, -1)
    flat.mul_(2)
    return m.second(y), flat


def outputs_that_share_memory(m, y):
    return m.second(y), y, y[:, :, 1:]


def read_without_a_gradient_first(m, y):
    with torch.no_grad():
        largest = y.max()
    return m.second(y) / largest, y


def crop_copied_and_changed(m, y):
    cropped = m.up(y.detach())[..., 1:-1]
    return cropped + 1, cropped.ravel().mul_(2), y * 1


AWKWARD = {
    **{one.__name__: one for one in (read_without_a_gradient_first, crop_copied_and_changed)},
    "a shared norm": lambda m, y: m.batch(F.max_pool2d(y, 1)).sum() + m.second(m.batch(m.gate(y))),
    "a pad that turns": lambda _, y: F.avg_pool1d(F.pad(y.flatten(2).mT, (0, 1)), 2).view(2, -1),
    "no way back": lambda m, y: F.conv2d(m.layer(y.permute(0, 2, 3, 1)), m.second.weight[:, :3]),
    "a group norm that is viewed": lambda m, y: (m.second(y), m.group(y).view(2, -1)),
    **{one.__name__: one for one in (overwritten, changed_between, changed_in_place_and_read, mean_changed)},
    **{one.__name__: one for one in (changed_through_a_view, outputs_that_share_memory)},
    "returned": lambda m, y: (m.second(z := m.batch(y).relu()), z),
    "used twice": lambda m, y: m.second(z := m.group(y)).sum() + z.cumsum(1),
    "two norms": lambda m, y: m.second(m.batch(y)) + m.second(m.group(y)),
    "after a join": lambda m, y: m.second(m.group(torch.cat([y[:, :3], y[:, 3:] * 2], 1)).sigmoid()),
    "also the residual": lambda m, y: m.gate(z := y.sin() + y.cumsum(2)) + z,
    "bilinear": lambda m, y: m.second(F.interpolate(y, scale_factor=2, mode="bilinear")),
    "by a fraction": lambda m, y: m.second(F.interpolate(y, scale_factor=1.5)),
    "an activation after the upsampling": lambda m, y: m.second(F.interpolate(y, scale_factor=2).exp()),
    "an activation after the pad": lambda m, y: m.second(F.pad(y, (1, 1)).cos()),
    "zeros before a max pool": lambda _, y: F.max_pool2d(F.pad(y, (0, 1, 0, 1)), 2),
    "a pool that counts real cells": lambda _, y: F.avg_pool2d(F.pad(y, (0, 1)), 2, 1, 1, count_include_pad=False),
    "a crop of channels": lambda m, y: m.up(y)[:, 1:, 1:] * 2,
    "a view": lambda m, y: m.second(y).view(2, -1) + y.view(2, -1)[:, :80],
    "its strides": lambda m, y: (m.second(y), y.as_strided((5,), (3,)) * 1),
    "a mean over one axis": lambda m, y: m.second(y - y.mean(2, keepdim=True)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_fusion_changes_no_value(name):
    fused(AWKWARD[name], "eager")


def test_activations_are_channels_last_between_layers_and_as_before_outside():
    def body(m, y):
        y = F.max_pool2d(y, 2, 1)
        return m.second(m.gate(y) + y)

    left, specs = fused(body)
    # A spec's layout is channels last if both its input and its result are.
    assert left == [] and [spec.layout for spec in specs] == ["channels_first", "channels_last", "channels_first"]


def test_a_tensor_that_must_keep_its_layout_leaves_the_others_free():
    def body(m, y):
        y.view(2, -1).mul_(2)
        return m.gate(m.gate(m.gate(m.gate(y))))

    assert [spec.layout for spec in fused(body, "eager")[1][2:4]] == ["channels_last"] * 2


def test_a_norm_keeps_its_digits_far_from_zero():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.InstanceNorm1d(2), nn.Conv1d(2, 2, 1)).to(DEVICE)
    x = torch.randint(-8, 8, (2, 2, 256), device=DEVICE).float()
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(2)[..., None]), model[0].bias.fill_(30_000)
        got = torch.compile(model, backend=convgen.fusing("eager"))(x)
        assert_close(got, model.double()(x.double()))


@pytest.mark.parametrize("training", [False, True])
def test_under_autocast(training):
    model = Block(lambda m, y: m.second(F.silu(m.batch(y)))).to(DEVICE).train(training)
    x, exact = wide(2, 3, 6, 6).detach(), copy.deepcopy(model).double()
    with torch.autocast(DEVICE.type, torch.float16), convgen.trace() as calls:
        got = torch.compile(model, backend=convgen.fusing("aot_eager"), fullgraph=True)(x.float())
    assert got.dtype == torch.float16 and bool(calls[1].spec.prologue) == training
    assert_close(got, exact(x))


def test_autocast_that_is_entered_inside_the_graph():
    def body(m, y):
        with torch.autocast(DEVICE.type, torch.float16):
            z = F.silu(m.batch(m.gate(y)))
            return m.second(z).sum() + convgen.conv(z, m.second.weight[:, :5], channel_axis=-1).sum()

    model, x = Block(body).to(DEVICE).eval(), wide(2, 3, 6, 6).detach().float()
    with torch.no_grad(), convgen.trace() as calls:
        got = torch.compile(model, backend=convgen.fusing("aot_eager"), fullgraph=True)(x)
        assert calls[1].spec.activation.name == "silu" and not torch.is_autocast_enabled(DEVICE.type)
        torch.testing.assert_close(got, model(x), rtol=1e-2, atol=1e-2)


MODEL = """
import torch
from torch import nn

def make():
    layers = [nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 1), nn.Upsample(scale_factor=1.5)]
    return nn.Sequential(*layers, nn.Conv2d(8, 8, 1), nn.Softmax(1)).eval(), torch.randn(1, 3, 4, 4)
"""


def test_explain_says_what_was_left_and_why(tmp_path, capsys):
    (tmp_path / "blocks.py").write_text(MODEL)
    assert main(["explain", f"{tmp_path / 'blocks.py'}:make", "--fuse", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(one["module"], one["operator"]) for one in report["unfused"]] == [("3", "interpolate"), ("5", "softmax")]
    assert "a whole number of times" in report["unfused"][0]["why"]
    assert main(["explain", f"{tmp_path / 'blocks.py'}:make", "--fuse"]) == 0
    assert "no prologue or epilogue can compute it" in capsys.readouterr().out
