"""Each unpromised part of PyTorch that convgen uses still means what it did.

Those that only make sense inside an operator or a compiler are held by tests/public/pytorch/.
"""

import os

import pytest
import torch
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from convgen.runtime.base import settings, torch_internals
from convgen.runtime.pytorch import guarded

X = torch.ones(2, 3)


def inside(context):
    def run(function):
        with context():
            function(X)

    return run


@pytest.mark.parametrize(
    ("question", "run"),
    [
        ("is_transforming", lambda f: torch.vmap(f)(X)),
        ("is_transforming", inside(torch.autograd.forward_ad.dual_level)),
        ("is_transforming", lambda f: torch.jit.trace(f, X, check_trace=False)),
        ("has_dispatch_mode", inside(lambda: FlopCounterMode(display=False))),
        ("has_dispatch_mode", inside(FakeTensorMode)),
        ("has_dispatch_mode", lambda f: make_fx(f, pre_dispatch=True)(X)),
        ("is_recording_a_graph", lambda f: make_fx(f)(X)),
        ("is_recording_a_graph", lambda f: make_fx(f, pre_dispatch=True)(X)),
        ("is_profiling", inside(lambda: torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]))),
        ("is_any_autocast_enabled", inside(lambda: torch.autocast("cpu"))),
        ("is_compiling_ahead_of_time", inside(lambda: V.set_aot_compilation(True))),
        ("saved_tensor_hook", inside(torch.autograd.graph.save_on_cpu)),
    ],
)
def test_a_state_shows_only_while_it_holds(question, run):
    answers, ask = [], getattr(torch_internals, question)
    run(lambda x: answers.append(ask()) or x)
    assert answers and all(answers) and not ask()


def test_the_quick_settings_are_the_public_ones(monkeypatch):
    for precision in ("tf32", "ieee"):
        torch.backends.cudnn.conv.fp32_precision = precision
        assert torch_internals.convolution_precision() == precision
    assert not torch_internals.is_deterministic()
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert torch_internals.is_deterministic()


@pytest.mark.parametrize("settings", [(True, True, False), (False, False, True)])
def test_cudnns_settings_are_the_public_ones(monkeypatch, settings):
    for name, value in zip(("deterministic", "enabled", "benchmark"), settings, strict=True):
        monkeypatch.setattr(torch.backends.cudnn, name, value)
    assert torch_internals.kernel_settings() == settings


def test_a_node_of_dynamos_graph_names_its_module():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stages = torch.nn.ModuleDict({"first": torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())})

        def forward(self, x):
            return self.stages["first"](x).sin()

    graphs = []
    torch.compile(Net(), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)(X)
    names = [torch_internals.module_of(node) for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert names == ["stages.first.0", "stages.first.1", ""]


def test_the_quick_environment_is_the_real_one(monkeypatch):
    for value, expected in (("torch", "torch"), (" Triton", "triton"), ("", "auto")):
        monkeypatch.setenv("CONVGEN_BACKEND", value)
        assert settings.default_backend() == expected
    del os.environ["CONVGEN_BACKEND"]
    assert settings.default_backend() == "auto"


def test_an_example_size_is_no_condition_of_the_graph():
    seen = []
    graph = make_fx(lambda x: seen.append(torch_internals.example_size(x.shape[1])) or x, tracing_mode="symbolic")(X)
    assert seen == [3] and not graph.shape_env.guards


def test_subclasses_are_asked_until_one_passes_a_call_on():
    class Asking(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *given):
            answers.append(torch_internals.subclasses_are_asked())
            return super().__torch_function__(
                lambda _: answers.append(torch_internals.subclasses_are_asked()), *given[1:]
            )

    answers, x = [], X.as_subclass(Asking)
    x.neg()
    with torch_internals.without_subclasses():
        x.neg()
    assert answers == [True, False]


def test_a_function_is_marked_as_constant_in_pytorchs_own_way():
    assert vars(torch_internals.constant_in_graphs(lambda: 0)) == vars(torch.compiler.assume_constant_result(lambda: 0))


def test_a_backend_can_guard_its_graph_on_a_modules_attribute(monkeypatch):
    def backend(graph, _):
        seen.append(torch_internals.guarded_value(guarded, "backend"))
        return graph

    seen, compiled = [], torch.compile(lambda x: x + 1, backend=backend, fullgraph=True)
    for name in ("torch", "torch", "auto"):
        monkeypatch.setenv("CONVGEN_BACKEND", name)
        compiled(X)
    assert seen == ["torch", "auto"]


def test_the_node_that_dynamo_is_adding_shows_only_then():
    @torch.compiler.allow_in_graph
    def look(x):
        nodes.append(torch_internals.node_being_added())
        return x + 1

    nodes = []
    torch.compile(lambda x: look(x), backend="eager", fullgraph=True)(X)
    assert [node and node.target for node in nodes] == [look, None]


def test_data_parallel_copies_modules_by_that_method():
    assert type(getattr(torch.nn.ReLU(), torch_internals.REPLICATE)()) is torch.nn.ReLU
    assert torch_internals.REPLICATE in torch.nn.parallel.replicate.__code__.co_names


@pytest.mark.parametrize(
    "other",
    [
        X[:1],
        X.T.contiguous().T,
        X.half(),
        X.to("meta"),
        X.to_sparse(),
        X.clone().requires_grad_(),
        torch.nn.Parameter(X, requires_grad=False),
        torch._neg_view(X),
        torch._efficientzerotensor(2, 3),
        None,
    ],
)
def test_tensors_like_tells_every_difference_but_values_and_addresses(other):
    fits = torch_internals.tensors_like(X, X)
    assert fits(X + 1, torch.zeros(7)[1:].view(2, 3)) and not fits(X, other) and not fits(other, X)


def test_a_guard_can_leave_the_rows_free():
    fits = torch_internals.tensors_with_rows_like([torch.ones(3, 2), torch.ones(2)], [True, False])
    assert fits(torch.ones(7, 2), torch.ones(2))
    assert not any(fits(x, torch.ones(2)) for x in (torch.ones(3, 4), torch.ones(2, 3).T, torch.ones(3, 2).half()))
    assert not fits(torch.ones(3, 2), torch.ones(3))


def test_a_change_in_place_shows_in_the_version():
    x = torch.ones(3)
    before = torch_internals.version(x)
    with torch.inference_mode():
        x[1:].mul_(2)
        assert torch_internals.version(x) > before and torch_internals.version(x.clone()) is None


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
def test_every_kind_of_hook_is_seen(kind):
    layer = torch.nn.ReLU()
    for register in (getattr(layer, f"register_{kind}"), getattr(torch.nn.modules.module, f"register_module_{kind}")):
        assert torch_internals.is_only_its_forward(layer)
        with register(print):
            assert not torch_internals.is_only_its_forward(layer)
