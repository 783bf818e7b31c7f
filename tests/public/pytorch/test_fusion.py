"""The backend of `torch.compile` that folds pads and pointwise operators into convolutions."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import convgen
from tests.public.pytorch.compiling import Graphs, assert_same_step, small_model, wide
from tests.support import DEVICE, assert_close

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Block(nn.Module):
    def __init__(self, body, **options):
        super().__init__()
        self.conv, self.body = nn.Conv2d(3, 3, 3, device=DEVICE, dtype=torch.float64, **options), body

    def forward(self, x):
        return self.body(self.conv, x)


def add_in_place(conv, x):
    y = conv(x)
    y += x
    return F.relu(y, inplace=True)


SIX, SLOPED = nn.ReLU6(), nn.LeakyReLU(0.3)
FUSIONS = {
    "all": (lambda conv, x: F.silu(conv(F.pad(x, (2, 0, 1, 1), "replicate")) + x), {}, ("replicate", True, "silu")),
    "in place": (add_in_place, {"padding": 1}, ("zeros", True, "relu")),
    "two pads": (lambda conv, x: SIX(conv(F.pad(x, (1, 0)))).cumsum(1), {"padding": 1}, ("zeros", False, "relu6")),
    "a function": (
        lambda conv, x: F.gelu(
            x + F.conv2d(F.pad(x, (1,) * 4, "circular"), conv.weight, conv.bias), approximate="tanh"
        ),
        {},
        ("circular", True, "gelu_tanh"),
    ),
    "a slope": (lambda conv, x: SLOPED(conv(x)).cumsum(1), {}, ("zeros", False, "leaky_relu")),
    "a changed result": (lambda conv, x: F.elu(conv(x)).view(-1).mul_(2), {}, ("zeros", False, None)),
    "two modes": (lambda conv, x: conv(F.pad(x, (1, 1, 0, 0), "reflect")), {"padding": 1}, ("zeros", False, None)),
    "a value": (lambda conv, x: conv(F.pad(x, (1, 1), value=2.0)).tanh(), {}, ("zeros", False, "tanh")),
    "a broadcast": (lambda conv, x: (conv(x) + x[:, :, :1, :1]).relu(), {}, ("zeros", False, "relu")),
    "a parameter": (lambda conv, x: F.silu(conv(x) + conv.bias.view(3, 1, 1)), {}, ("zeros", False, "silu")),
    "two users": (lambda conv, x: (y := conv(x)).relu() * y.cumsum(1), {}, ("zeros", False, None)),
}


@pytest.mark.parametrize(
    ("name", "around"),
    [*((name, convgen.override) for name in FUSIONS), *((name, nullcontext) for name in ("all", "in place"))],
)
def test_fusion_folds_what_it_can_and_changes_no_value(name, around):
    body, options, expected = FUSIONS[name]
    model, graphs = Block(body, **options), Graphs()
    compiled = torch.compile(model, backend=convgen.fusing(graphs), fullgraph=True, dynamic=name == "all")

    def fused(x):
        with around():
            return compiled(x)

    with convgen.trace() as calls:
        assert_same_step(fused, model, wide(2, 3, 5, 6), parameters=list(model.parameters()))
    spec = calls[0].spec
    assert (spec.padding_mode[-1], spec.residual, spec.activation and spec.activation.name) == expected
    assert bool(graphs.operators("pad")) == (name in ("two modes", "a value"))


@pytest.mark.parametrize(
    ("pads", "mode", "dim", "cells"),
    [((1, 1, 0, 0), "constant", 2, 2), ((0, 1, 2, 1), "reflect", -2, 2), ((1, 1, 0, 0), "constant", 0, 0)],
)
def test_a_join_with_earlier_cells_becomes_a_prefix(pads, mode, dim, cells):
    weight = wide(4, 3, 3, 3).detach()

    def block(cache, x):
        return F.conv2d(F.pad(torch.cat([cache, x], dim=dim), pads, mode), weight).relu()

    graphs = Graphs()
    compiled = torch.compile(block, backend=convgen.fusing(graphs), fullgraph=True)
    with convgen.trace() as calls:
        assert_same_step(compiled, block, wide(2, 3, cells or 4, 5), wide(2, 3, 4, 5))
    assert calls[0].spec.prefix == cells and bool(graphs.operators("cat")) != bool(cells)


def norm(y, t, **keys):
    return F.batch_norm(y, t.detach(), t.detach().abs() + 1, t * 2, t, **keys)


def changed_and_read_again(y, _):
    y.relu_()
    return y * 2


def changed_through_an_alias(y, _):
    same = F.dropout(y, training=False)
    same.mul_(3)
    return same + y


def operand_changed_meanwhile(y, t):
    gain = (t * 1).view(3, 1, 1).detach()
    scaled = y + gain
    gain.mul_(2)
    return scaled.sin() + gain


# What follows the convolution, and the epilogue that it becomes. `t` has a value per channel.
CHAINS = {
    "batch norm": (lambda y, t: norm(y, t).relu(), "((y - t0) * (rsqrt(t1 + 1e-05) * t2)) + t3"),
    "no affine": (lambda y, t: F.batch_norm(y, t.detach(), t.detach().exp(), eps=0.5), "(y - t0) * rsqrt(t1 + 0.5)"),
    "training": (lambda y, t: F.batch_norm(y, None, None, t, training=True).relu(), None),
    "prelu": (lambda y, t: F.prelu(y, t), "where(y > 0, y, y * t0)"),
    "snake": (lambda y, t: y + (y * (a := t.view(3, 1, 1))).sin().pow(2) / (a + 9), "y + ((sin(y * t0) ** 2) / t1)"),
    "layer scale": (lambda y, t: F.dropout(F.gelu(y), training=False).mul(t[:, None, None]) / 1.0, "gelu(y) * t0"),
    "two users": (lambda y, _: y.relu() * y, "relu(y) * y"),
    "in place": (
        lambda y, t: F.mish(y.mul_(t[0]).sub_(0.5, alpha=-2), True).neg_(),
        "mish((y * t0) - (0.5 * (-2))) * (-1)",
    ),
    "a test": (lambda y, _: torch.where(y > 0.5, 1 - y, F.softplus(y)), "where(y > 0.5, 1 - y, softplus(y))"),
    "hardtanh": (lambda y, _: F.hardtanh(y, -0.5, 0.5), "where(y <= (-0.5), -0.5, where(y >= 0.5, 0.5, y))"),
    "also returned": (lambda y, _: torch.stack([(z := y * 2), z.sin()]), "y * 2"),
    "a larger result": (lambda y, t: y.cos() * t.view(3, 1, 1, 1, 1), "cos(y)"),
    "another type": (lambda y, _: (y * 3).float().sin().double(), "y * 3"),
    "a rounding mode": (lambda y, _: torch.div(y, 2, rounding_mode="floor") + y, None),
    "changed and read again": (changed_and_read_again, ...),
    "changed through an alias": (changed_through_an_alias, ...),
    "an operand changed meanwhile": (operand_changed_meanwhile, "y + t0"),
    "doubling": (lambda y, _: [y := (y * y).sin() for _ in range(20)][-1], ...),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_pointwise_operators_becomes_the_epilogue(name):
    after, expected = CHAINS[name]

    def block(x, weight, t):
        return torch.cat([after(F.conv2d(x, weight), t).flatten(), t])

    compiled = torch.compile(block, backend=convgen.fusing("eager"), fullgraph=True)
    with convgen.trace() as calls, convgen.backend("torch" if name == "doubling" else "triton"):
        assert_same_step(compiled, block, wide(2, 2, 4, 5), wide(3, 2, 2, 2), wide(3))
    assert expected is ... or calls[0].spec.table().get("epilogue") == expected


def test_a_residual_block_in_eval_mode_leaves_nothing_but_convolutions():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            first = (nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True))
            self.main = nn.Sequential(*first, nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
            self.side = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))

        def forward(self, x):
            y = self.main(x)
            y += self.side(x)
            return y.relu_()

    model, x, graphs = Residual().to(DEVICE, torch.float64), wide(2, 3, 5, 6), Graphs()
    model(x)  # for statistics other than 0 and 1
    compiled = torch.compile(model.eval(), backend=convgen.fusing(graphs), fullgraph=True)
    assert_same_step(compiled, model, x, parameters=list(model.parameters()))
    graphs = []
    torch.compiler.reset()
    # As a frozen backbone, whose input still needs a gradient.
    frozen = torch.compile(
        model.requires_grad_(False), backend=convgen.fusing(lambda one, _: graphs.append(one) or one)
    )
    assert_same_step(frozen, model, x)
    assert [node.name.rstrip("_0123456789") for node in graphs[0].graph.nodes if node.op == "call_function"] == [
        "run"
    ] * 3


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    "change",
    [torch.cos_, nn.Hardsigmoid(inplace=True), lambda x: torch.ops.aten.mul_.Tensor(x[:], x), lambda x: x.data.neg_()],
)
def test_fusion_does_not_move_a_read_past_a_change(change, before):
    def body(conv, x):
        x = x * 1
        if not before:
            return conv(x) + change(x)
        padded = F.pad(x, (1, 1))
        change(x)
        return conv(padded)

    model, x = Block(body, padding=1), wide(2, 3, 5, 6)
    with torch.no_grad():
        expected = model(x)
        compiled = torch.compile(convgen.convert(model), backend=convgen.fusing("eager"), fullgraph=True)
        assert_close(compiled(x), expected)


def cache_overwritten(x, w, t):
    cache = x[:, :, :1] * t[:, None]
    y = F.conv1d(torch.cat([cache, x], 2), w)
    cache.copy_(x[:, :, -1:])
    return y


def padded_input_overwritten(x, w, _):
    h = x * 2
    h += F.conv1d(F.pad(h, (1, 0)), w)
    return h


def addend_overwritten(x, w, _):
    s = x[:, :, 1:] * 2
    s += F.silu(F.conv1d(x, w) * 0.5 + s)
    return s


def statistics_updated_meanwhile(x, w, t):
    mean, variance = t.detach() * 1, t.detach().exp()
    with torch.no_grad():
        return F.batch_norm(F.conv1d(x, w), mean, variance) + F.batch_norm(
            x[:, :, 1:] + 5, mean, variance, training=True
        )


PROGRAMS = {
    **{one.__name__: one for one in (cache_overwritten, padded_input_overwritten, addend_overwritten)},
    "statistics": statistics_updated_meanwhile,
    "an input overwritten outside": lambda x, w, t: F.silu(F.conv1d(x, w) + t[:, None]),
    "a result overwritten outside": lambda x, w, _: F.conv1d(x, w).relu() * 1.0,
    "no gradient": lambda x, w, _: torch.where(F.conv1d(x, w) > 0, x.new_ones(()), -1.0),
    "vmap after": lambda x, w, t: torch.vmap(lambda one: F.conv1d(x, w) * one)(t),
    "vmap around": lambda x, w, _: torch.vmap(lambda one: convgen.conv(one[None], w).relu())(x),
    "a batch by value": lambda x, w, t: F.conv1d(x[x[:, 0, 0] > -9], w) * t.detach().exp()[:, None],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that_runs_unfused_runs_fused(name):
    def outcome(function):
        torch.manual_seed(0)
        x, w, t = wide(2, 3, 5), wide(3, 3, 2), wide(3).detach()
        result = function(x, w, t)
        if name == "an input overwritten outside":
            t.mul_(2)
        if name == "a result overwritten outside":
            result.add_(1)
        return [result, *(torch.autograd.grad(result.sin().sum(), (x, w)) if result.requires_grad else ())]

    with convgen.backend("torch" if name == "a batch by value" else "triton"):
        found = outcome(torch.compile(PROGRAMS[name], backend=convgen.fusing("eager"), fullgraph=True))
        for got, want in zip(found, outcome(PROGRAMS[name]), strict=True):
            assert_close(got, want)


def checkpointed(x, weight):
    return checkpoint(lambda x: F.conv2d(x, weight).relu(), x, use_reentrant=False)


SPELLINGS = {
    "keywords": (lambda x, weight: torch.conv2d(input=x, weight=weight, padding="same").relu(), "conv", "relu"),
    "no batch": (lambda x, weight: F.conv1d(x[0, :, 0], weight[:, :, 0], None, 2).tanh(), "conv", "tanh"),
    "transposed": (lambda x, weight: F.conv_transpose2d(x, weight, stride=2).relu(), "conv_transpose", "relu"),
    "nothing to fold": (lambda x, weight: F.conv3d(x[:, :, None], weight[:, :, None]), "conv", None),
    "checkpointed": (checkpointed, "conv", "relu"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_fusion_takes_pytorchs_convolutions_as_they_are(name, backend):
    function, op, activation = SPELLINGS[name]
    compiled = torch.compile(function, backend=convgen.fusing("aot_eager"), fullgraph=True)
    with convgen.trace() as calls:
        assert_same_step(compiled, function, wide(1, 2, 4, 4), wide(2, 2, 3, 3))
    assert {(call.op, call.backend) for call in calls} == {(op, backend)}
    assert (calls[0].spec.activation and calls[0].spec.activation.name) == activation


def test_a_fused_model_that_was_not_converted_follows_the_backend_and_a_trace():
    model, x = small_model(), wide(1, 3, 4, 4)
    compiled = torch.compile(model, backend=convgen.fusing("aot_eager"), fullgraph=True)
    with convgen.backend("torch"):
        compiled(x)
    for name in ("torch", "triton", "auto"):
        with convgen.backend(name), convgen.trace() as calls:
            assert_close(compiled(x), model(x))
        assert [call.op for call in calls] == ["conv", "conv_transpose"]
        assert [call.backend == "triton" for call in calls] == [name == "triton"] * 2
        assert (calls[0].spec.padding_mode[0], calls[0].spec.activation.name) == ("reflect", "gelu")


def test_fusion_leaves_to_pytorch_what_convgen_cannot_run():
    x, weight = torch.randn(1, 2, 5, dtype=torch.complex64), torch.randn(2, 2, 3, dtype=torch.complex64)
    compiled = torch.compile(lambda x: F.conv1d(x, weight).tanh(), backend=convgen.fusing("eager"), fullgraph=True)
    assert torch.equal(compiled(x), F.conv1d(x, weight).tanh())


def test_the_fusing_backend_leads_to_inductor():
    model, x = Block(add_in_place, padding=1), wide(2, 3, 5, 6)
    with torch.no_grad(), convgen.trace() as calls:
        expected = model(x)
        assert_close(torch.compile(convgen.convert(model), backend=convgen.fusing(), fullgraph=True)(x), expected)
    assert [(call.spec.residual, call.spec.activation.name) for call in calls] == [(True, "relu")]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_fused_model_on_meta_tensors_traces_as_it_would_run(compiler):
    model = convgen.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())).to("meta")
    compiled = torch.compile(model, backend=convgen.fusing(compiler))
    for _ in range(2):
        with convgen.trace() as calls, torch.no_grad():
            compiled(torch.empty(2, 3, 8, 8, device="meta"))
        assert [call.spec.activation.name for call in calls] == ["relu"]
