"""The drop-in for causal-conv1d, against that package's recorded values and against its rules, a token at a time."""

import json
import operator
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import convgen
from convgen.compat import causal_conv1d as package
from convgen.runtime.gpu.launcher import Launcher
from tests.support import DEVICE, ROOT, assert_close, python, tensor

CASES = json.loads((ROOT / "tests" / "golden" / "causal_conv1d.json").read_text())["cases"]
RECORDED = {torch.float32: (3e-4, 1e-3), torch.float16: (3e-3, 5e-3), torch.bfloat16: (1e-2, 2e-2)}


def values(record):
    return torch.tensor(record["data"], dtype=getattr(torch, record["dtype"]), device=DEVICE).view(record["shape"])


def in_memory(record):
    """With the recorded strides. Its `_base` has marks in the gaps."""
    memory = values(record).new_full((record["storage"],), 55)
    view = memory.as_strided(record["shape"], record["strides"], record["offset"])
    view.copy_(values(record))
    return view.detach(), memory


def assert_as_recorded(got, expected, exact):
    rtol, atol = (0, 0) if exact else RECORDED[expected.dtype]
    torch.testing.assert_close(got, expected, rtol=rtol, atol=atol)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_recorded_values(case):
    placed = {name: in_memory(one) for name, one in case["args"].items() if isinstance(one, dict)}
    given = case["args"] | {name: view.requires_grad_(name in case["grads"]) for name, (view, _) in placed.items()}
    function = operator.attrgetter(case["function"])(package)
    if case["raises"]:
        with pytest.raises(NotImplementedError):
            function(**given)
        return
    results = function(*given.values()) if case["positional"] else function(**given)
    results = results if len(case["returns"]) > 1 else (results,)
    for got, record in zip(results, case["returns"].values(), strict=True):
        assert (got is None) == (record is None)
        if record:
            assert_as_recorded(got, values(record), record.get("exact"))
            assert "unit_stride" not in record or got.stride(record["unit_stride"]) == 1
            assert "aliases" not in record or got.data_ptr() == given[record["aliases"]].data_ptr()
    if case["grads"]:
        arriving = [in_memory(record)[0] for record in case["cotangents"]]
        grads = torch.autograd.grad(results, [given[name] for name in case["grads"]], arriving)
        for got, record in zip(grads, case["grads"].values(), strict=True):
            assert_as_recorded(got, values(record), exact=False)
    for name, (_, memory) in placed.items():
        record = case["args"][name] | case["mutated"].get(name, {})
        assert_as_recorded(memory, in_memory(record)[1], record.get("exact", True))


def token_by_token(x, weight, bias, ids, initial):
    kept, joined, rows = weight.shape[1] - 1, torch.cat([initial, x], 2), []
    for row, own in zip(joined, ids.tolist(), strict=True):
        own = own[:1] * kept + own
        for token in range(x.shape[2]):
            taps = [tap for tap in range(kept + 1) if own[token + tap] == own[token + kept]]
            total = bias + sum(weight[:, tap] * row[:, token + tap] for tap in taps)
            rows.append(F.silu(total) if own[token + kept] >= 0 else torch.zeros_like(total))
    return torch.stack(rows).unflatten(0, (len(x), -1)).mT


@pytest.mark.parametrize("width", [1, 2, 7])
def test_packed_rows_in_two_calls_give_the_rules_values(backend, width):
    ids = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 1, 2], [4, -1, 4, 5, 5, 5, -1, 6, 6], [3] * 9], device=DEVICE)
    x, weight, bias, initial = tensor(3, 5, 9), tensor(5, width), tensor(5), tensor(3, 5, width - 1)
    leaves = [one.requires_grad_() for one in (x.masked_fill_(ids[:, None] < 0, torch.nan), weight, bias, initial)]
    with convgen.trace() as calls:
        first, state = package.causal_conv1d_fn(x[..., :4], weight, bias, ids[:, :4], initial, True, None, "silu")
        got = torch.cat(
            [first, package.causal_conv1d_fn(x[..., 4:], weight, bias, ids[:, 4:], state, activation="swish")], 2
        )
    expected = token_by_token(x.double(), weight.double(), bias.double(), ids, initial.double())
    assert_close(got, expected)
    assert {call.backend for call in calls} == {backend}
    grads = (torch.autograd.grad(one.sin().sum(), leaves[: 3 + (width > 1)]) for one in (got, expected))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("width", "length"), [(1, 0), (4, 3), (3, 5)])
def test_steps_on_a_pool_give_the_whole_rows_and_touch_no_other_slot(monkeypatch, width, length, ring):
    monkeypatch.setenv("CONVGEN_BACKEND", "torch")
    x, weight, bias = tensor(5, 3, 12), tensor(3, width), tensor(3)
    memory = torch.zeros(6, 3, length, device=DEVICE)
    slots, seen, steps = torch.tensor([-1, 3, 4, 0, -7], device=DEVICE), torch.randint(9, (5,), device=DEVICE), []
    for chunk in x.split(random.Random(width).sample([1, 1, 3, 7], 4), 2):
        steps.append(
            package.causal_conv1d_update(chunk, memory[1:5], weight, bias, None, seen if ring else None, slots)
        )
        seen += chunk.shape[2]
    expected = F.conv1d(F.pad(x.double(), (width - 1, 0)), weight.double()[:, None], bias.double(), groups=3)
    expected[[0, 2, 4]] = 0
    assert_close(torch.cat(steps, 2), expected)
    assert not memory[[0, 2, 3, 5]].any()
    assert not package.causal_conv1d_update(x, memory[:1], weight, conv_state_indices=slots * 0 - 1).any()
    assert not memory[0].any()


@pytest.mark.parametrize("last", [False, True])
def test_each_function_is_one_launch_and_no_operator_of_pytorchs_moves_a_value(last):
    x, dout = (tensor(2, 8, 16, dtype=torch.bfloat16, channels_last=last) for _ in range(2))
    weight, bias, ids = tensor(8, 4), tensor(8), torch.zeros(2, 16, dtype=torch.int32, device=DEVICE)
    initial, final, wider = torch.randn_like(x[..., :3]), torch.empty_like(x[..., :3]), x.repeat(1, 2, 1)
    functions = package.cpp_functions
    calls = [
        lambda: functions.causal_conv1d_fwd_function(x, weight, bias, ids, initial, final, True),
        lambda: functions.causal_conv1d_bwd_function(
            x, weight, bias, dout, ids, initial, final, wider[:, 8:], True, True
        ),
        lambda: package.causal_conv1d_update(x[..., 0], initial, weight, bias, "silu", ids[:, 0], ids[0, :2]),
    ]
    launches = []
    with (
        mock.patch.object(Launcher, "__call__", lambda self, _: launches.append(len(self.plan.launches))),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        for call in calls:
            call()
    assert launches in ([1, 1, 1], [1, 2, 1])
    moving = {"aten::copy_", "aten::cat", "aten::where", "aten::fill_", "aten::addcmul", "aten::index"}
    assert not moving & {event.name for event in profile.events()}


@pytest.mark.usefixtures("backend")
def test_states_and_a_gradient_may_be_written_over_the_inputs():
    x, dout, weight, state = tensor(2, 3, 2), tensor(2, 3, 2), tensor(3, 4), tensor(2, 3, 3)
    backward = package.cpp_functions.causal_conv1d_bwd_function
    expected = backward(x, weight, None, dout, None, state, None, None, True, True)
    torch.testing.assert_close(backward(x, weight, None, dout, None, state, None, dout, True, True), expected)
    later = torch.cat([state, x], 2)[..., 2:]
    expected = package.causal_conv1d_fn(x, weight, initial_states=state)
    got, final = package.causal_conv1d_fn(x, weight, None, None, state, True, state)
    assert final is state and torch.equal(state, later) and torch.equal(got, expected)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("width", [1, 4, 12])
def test_the_backward_function_compiles_whole_and_gives_autograds_gradients(width):
    leaves = [tensor(*shape).requires_grad_() for shape in ((2, 3, 6), (3, width), (3,), (2, 3, width - 1))]
    ids, arriving = torch.tensor([[0, 0, 1, 1, 1, 1]] * 2, device=DEVICE), (tensor(2, 3, 6), tensor(2, 3, width - 1))
    result, final = package.causal_conv1d_fn(*leaves[:3], ids, leaves[3], True, None, "silu")
    loss = (result * arriving[0]).sum() + (final * arriving[1]).sum()
    expected = torch.autograd.grad(loss, leaves, materialize_grads=True)
    torch.compiler.reset()
    backward = torch.compile(package.cpp_functions.causal_conv1d_bwd_function, backend="aot_eager", fullgraph=True)
    x, weight, bias, initial = (one.detach() for one in leaves)
    wider = torch.zeros(2, 6, 6, device=DEVICE)
    got = backward(x, weight, bias, arriving[0], ids, initial, arriving[1], wider[:, 3:], True, True)
    torch.testing.assert_close((wider[:, 3:], *got[1:]), expected)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only a GPU has CUDA graphs")
@pytest.mark.parametrize("name", ["triton", "auto"])
def test_a_cuda_graph_replays_a_step(name, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", name)
    x, weight, state = tensor(2, 64, 5), tensor(64, 4), torch.zeros(3, 64, 4, device=DEVICE)
    token, slots, graph, steps = x[..., 0].clone(), torch.tensor([2, 0], device=DEVICE), torch.cuda.CUDAGraph(), []
    package.causal_conv1d_update(token, state.clone(), weight, conv_state_indices=slots)
    with torch.cuda.graph(graph):
        result = package.causal_conv1d_update(token, state, weight, conv_state_indices=slots)
    for cell in x.unbind(2):
        token.copy_(cell)
        graph.replay()
        steps.append(result.clone())
    assert_close(torch.stack(steps, 2), F.conv1d(F.pad(x.double(), (3, 0)), weight.double()[:, None], groups=64))


def test_it_compiles_whole_and_ignores_autocast(backend):
    def both(x, weight, ids, state, slots):
        packed, last = package.causal_conv1d_fn(x, weight, seq_idx=ids, return_final_states=True, activation="silu")
        step = package.causal_conv1d_update(x[..., 0], state, weight, None, "silu", ids[:, -1], slots)
        return packed, last, step, package.causal_conv1d_fn(x, weight)

    x, weight, state = tensor(2, 3, 4).requires_grad_(), tensor(3, 3), tensor(3, 3, 4)
    ids, slots, other = (
        torch.tensor([[0, 0, 1, 1]] * 2, device=DEVICE),
        torch.tensor([2, 0], device=DEVICE),
        state.clone(),
    )
    with torch.autocast(DEVICE.type, torch.bfloat16), convgen.trace() as calls:
        got = torch.compile(both, backend="aot_eager", fullgraph=True)(x, weight, ids, state, slots)
    torch.testing.assert_close((*got, state), (*both(x, weight, ids, other, slots), other))
    assert [call.backend for call in calls] == [backend] * 3


@pytest.mark.parametrize(
    ("words", "call"),
    [
        (r"weight has shape \(2, 4\). Use \(3, width\)", lambda x, w: package.causal_conv1d_fn(x, w[:2])),
        ("bias has dtype", lambda x, w: package.causal_conv1d_fn(x, w, w[:, 0].half())),
        ("seq_idx has dtype", lambda x, w: package.causal_conv1d_fn(x, w, seq_idx=x[:, 0])),
        (r"initial_states .* Use \(2, 3, 3\)", lambda x, w: package.causal_conv1d_fn(x, w, initial_states=x)),
        ("2 columns, too few", lambda x, w: package.causal_conv1d_update(x, x[..., :2], w)),
        ("conv_state has shape", lambda x, w: package.causal_conv1d_update(x, x[:1], w)),
    ],
)
def test_a_tensor_that_does_not_fit_raises_as_in_the_original(words, call):
    with pytest.raises(RuntimeError, match=words):
        call(tensor(2, 3, 5), tensor(3, 4))


INSTALLING = """
import importlib.metadata, importlib.util, sys
from convgen import SpecError
from convgen.compat import causal_conv1d as own

sys.modules["causal_conv1d"] = sys
try:
    own.install()
except SpecError as error:
    print(error)
del sys.modules["causal_conv1d"]
own.install(), own.install()
from causal_conv1d import causal_conv1d_fn
from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
from causal_conv1d.cpp_functions import causal_conv1d_bwd_function
assert causal_conv1d_fn is own.causal_conv1d_fn and importlib.util.find_spec("causal_conv1d")
print(importlib.metadata.version("causal-conv1d"), importlib.metadata.packages_distributions()["causal_conv1d"])
"""


def test_install_answers_imports_and_questions_about_the_version():
    done = python("-c", INSTALLING)
    assert "already imported" in done.stdout and done.stdout.endswith("1.7.0 ['causal_conv1d']\n"), done.stderr
