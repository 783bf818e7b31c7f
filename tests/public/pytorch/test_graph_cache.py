"""AOTAutograd's cache serves graphs with convgen's calls, and never one that would now trace to something else."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import convgen
from convgen.runtime.passes import dispatch
from convgen.runtime.pytorch import graph_keys
from tests import scripted as scripts
from tests.support import DEVICE, assert_close, python, tensor


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))


@pytest.fixture
def layer():
    """Inductor needs no C++ compiler for this one."""
    return nn.Conv1d(3, 4, 3, bias=False, device=DEVICE, dtype=torch.float64)


def is_served(layer, backend="inductor"):
    """Compiles and checks a training step, as a new process would."""
    torch.compiler.reset()
    counters.clear()
    x = tensor(1, 3, 20, dtype=torch.float64)
    results = torch.compile(layer, backend=backend, fullgraph=True)(x), torch.conv1d(x, layer.weight)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sin().sum(), layer.weight)[0] for y in results))
    assert not counters["aot_autograd"]["autograd_cache_bypass"]
    return bool(counters["aot_autograd"]["autograd_cache_hit"])


@pytest.mark.parametrize("fuse", [False, True])
def test_a_warm_start_is_served_and_keeps_its_backend(layer, fuse):
    model, compiler = (layer, convgen.fusing()) if fuse else (convgen.convert(layer), "inductor")
    for is_warm in (False, True):
        for name in ("triton", "torch"):
            with convgen.backend(name), convgen.trace() as calls:
                assert is_served(model, compiler) == is_warm
            assert [call.backend for call in calls] == [name] * 2


def test_other_source_code_is_not_served(layer, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    convgen.convert(layer)
    assert (is_served(layer), is_served(layer)) == (False, True)
    monkeypatch.setattr(graph_keys, "_source", lambda: "another release")
    assert not is_served(layer)


def test_a_graph_from_before_a_race_is_not_served_after_it(layer, scripted, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", "auto")
    scripted.torch_seconds = 0.1
    assert not is_served(convgen.convert(layer)) and scripted.timed
    scripts.forget()
    monkeypatch.setattr(dispatch, "run_pass", None)  # PyTorch has won, so no operator of convgen's is left
    assert (is_served(layer), is_served(layer)) == (False, True)


def test_each_node_has_a_key_after_fusion():
    def keep(graph, _):
        keys.extend(node.args[5:] for node in graph.graph.nodes if node.op == "call_function")
        return graph

    keys = []
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), convgen.nn.Conv1d(4, 4, 3), nn.Conv1d(4, 4, 1)).to(DEVICE)
    torch.compiler.reset()
    torch.compile(model, backend=convgen.fusing(keep), fullgraph=True)(tensor(1, 3, 8))
    assert len(keys) == 3 and all(keys)


@pytest.mark.long
def test_another_process_is_served():
    code = """
import torch, convgen
from tests.support import DEVICE, tensor
from torch._dynamo.utils import counters

model = torch.nn.Sequential(torch.nn.Conv1d(3, 4, 3, bias=False), torch.nn.MaxPool1d(2)).to(DEVICE)
torch.compile(convgen.convert(model), fullgraph=True)(tensor(1, 3, 20)).sum().backward()
print(counters["aot_autograd"]["autograd_cache_hit"])
"""
    assert [python("-c", code).stdout.split() for _ in range(2)] == [["0"], ["1"]]
