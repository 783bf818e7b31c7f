"""`torch.compile` and `torch.export`."""

import copy
import io
from contextlib import nullcontext
from types import MethodType

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import convgen
from convgen.runtime.package import BoundOp
from tests import scripted as scripts
from tests.support import DEVICE, assert_close, python, tensor

F = torch.nn.functional


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # export refuses any other; the tensors here are float64


class Graphs:
    """A backend that keeps the graphs that Inductor would get, and runs them as they are."""

    def __init__(self):
        self.compiles, self.graphs = 0, []

    def __call__(self, graph, inputs):
        from functorch.compile import aot_module_simplified, make_boxed_func

        def keep(traced, _):
            self.graphs.append([str(node.target) for node in traced.graph.nodes if node.op == "call_function"])
            return make_boxed_func(traced)

        self.compiles += 1
        return aot_module_simplified(graph, inputs, fw_compiler=keep, bw_compiler=keep)

    def operators(self, word):
        return [name for graph in self.graphs for name in graph if word in name]


def wide(*shape, **options):
    return tensor(*shape, dtype=torch.float64, **options).requires_grad_()


def assert_same_step(function, other, *tensors, parameters=()):
    got, expected = function(*tensors), other(*tensors)
    assert_close(got, expected)
    assert got.stride() == expected.stride()
    leaves = (*tensors, *parameters)
    for one, wanted in zip(*(torch.autograd.grad(y.sin().sum(), leaves) for y in (got, expected)), strict=True):
        assert_close(one, wanted, "gradient")


def changes_parity(backend):
    """Older releases' own pools make each size's remainder a condition of the graph."""
    return int(backend == "triton" or torch.__version__ >= "2.14")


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


def small_model():
    layers = [nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), nn.GELU(), nn.MaxPool2d(2)]
    layers += [nn.ConvTranspose2d(4, 2, 2, 2), nn.AdaptiveAvgPool2d(2)]
    return nn.Sequential(*layers).to(DEVICE, torch.float64)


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


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_any_size_and_has_gradients(backend, strict):
    model = convgen.convert(small_model())
    sizes = ({0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    program = torch.export.export(
        model, (tensor(2, 3, 8, 10, dtype=torch.float64),), dynamic_shapes=sizes, strict=strict
    )
    assert ("convgen.conv" in program.graph_module.code) == (backend == "triton")
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    assert_same_step(loaded, convgen.revert(model), x := wide(3, 3, 12 + changes_parity(backend), 8))
    assert_close(torch.func.jvp(loaded, (x,), (x.cos(),))[1], torch.func.jvp(model, (x,), (x.cos(),))[1])


def test_export_under_auto_stays_free_of_convgen_unless_a_kernel_is_known_to_win(scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    layer, x = convgen.nn.Conv1d(3, 4, 3, device=DEVICE, dtype=torch.float64), tensor(1, 3, 20, dtype=torch.float64)
    assert "convgen" not in torch.export.export(layer, (x,)).graph_module.code.replace("convgen/", "")
    assert not scripted.timed
    layer(x)
    assert "ops.convgen.conv" in torch.export.export(layer, (x,)).graph_module.code


def test_a_program_that_was_left_to_pytorch_follows_autocast(scripted, monkeypatch):  # noqa: ARG001
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    model, x = convgen.convert(nn.Sequential(nn.Linear(4, 4), nn.Conv1d(2, 2, 3)).to(DEVICE)), tensor(1, 2, 4)
    program = torch.export.export(model, (x,)).module()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert program(x).dtype == torch.bfloat16


def test_a_batch_that_depends_on_values_exports(backend):  # noqa: ARG001
    class Head(nn.Sequential):
        def forward(self, x, keep):
            return super().forward(x[keep])

    model = Head(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)).to(DEVICE, torch.float64)
    x, keep = tensor(3, 3, 6, 6, dtype=torch.float64), torch.tensor([True, False, True], device=DEVICE)
    expected, program = model(x, ~keep), torch.export.export(convgen.convert(model), (x, keep))
    assert_close(program.module()(x, ~keep), expected)


def test_another_process_loads_an_exported_program(tmp_path):
    layer, x = convgen.nn.Conv1d(3, 4, 3, device=DEVICE, dtype=torch.float64), tensor(1, 3, 9, dtype=torch.float64)
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    torch.save((x, F.conv1d(x, layer.weight, layer.bias)), tmp_path / "pair.pt")
    code = f"""
import torch, convgen
x, expected = torch.load({str(tmp_path / "pair.pt")!r})
torch.testing.assert_close(torch.export.load({str(tmp_path / "layer.pt2")!r}).module()(x), expected)
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr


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
    "two pads": (lambda conv, x: SIX(conv(F.pad(x, (1, 0)))) * 2, {"padding": 1}, ("zeros", False, "relu6")),
    "a function": (
        lambda conv, x: F.gelu(
            x + F.conv2d(F.pad(x, (1,) * 4, "circular"), conv.weight, conv.bias), approximate="tanh"
        ),
        {},
        ("circular", True, "gelu_tanh"),
    ),
    "a slope": (lambda conv, x: SLOPED(conv(x)) * 2, {}, ("zeros", False, "leaky_relu")),
    "a changed result": (lambda conv, x: F.elu(conv(x)).view(-1).mul_(2), {}, ("zeros", False, None)),
    "two modes": (lambda conv, x: conv(F.pad(x, (1, 1, 0, 0), "reflect")), {"padding": 1}, ("zeros", False, None)),
    "a value": (lambda conv, x: conv(F.pad(x, (1, 1), value=2.0)).tanh(), {}, ("zeros", False, "tanh")),
    "a broadcast": (lambda conv, x: (conv(x) + x[:, :, :1, :1]).relu(), {}, ("zeros", False, None)),
    "two users": (lambda conv, x: (y := conv(x)).relu() * y, {}, ("zeros", False, None)),
    "an add after": (lambda conv, x: conv(x).sigmoid() + x, {"padding": 1}, ("zeros", False, "sigmoid")),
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
