"""`sequence_ids`, `return_prefix`, `state` and `recompute` in `convgen.conv` and in specs."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import convgen
from convgen import SpecError
from convgen.codegen.specs.epilogue import ACTIVATIONS
from convgen.runtime.gpu.launcher import Launcher
from convgen.tools import reference_sequences
from tests.support import DEVICE, assert_close, tensor

SHORT = {"groups": "depthwise", "padding": "causal"}
SMOOTH = [None, "silu", "silu", "gelu", "gelu_tanh", "tanh", "sigmoid"]


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def lying(rng, *shape, dtype):
    """Dense in either layout, or a part of something larger, or with no axis contiguous."""
    way = rng.choice(["first", "last", "wider", "longer", "late", "scattered"])
    batch, channels, length, *others = shape
    if way == "wider":
        return tensor(batch, channels + 8, length, *others, dtype=dtype, channels_last=True)[:, 8:]
    if way in ("longer", "late"):
        return tensor(batch, channels, length + 8, *others, dtype=dtype).narrow(2, int(way == "late"), length)
    if way == "scattered":
        return tensor(batch, channels, 2 * length, *others, dtype=dtype)[:, :, ::2]
    return tensor(*shape, dtype=dtype, channels_last=way == "last")


def drawn(seed, short, decodes):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, channels, length = rng.randint(1, 3), rng.choice([1, 5, 8, 64]), rng.choice([1, 2, 7, 16, 24, 37])
    taps, dilation, others = rng.choice([1, 2, 3, 4, 4, 7]), rng.choice([1, 1, 1, 2]), [4] * (not short and seed % 2)
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64])
    of_weight, kept = rng.choice([dtype, dtype, torch.float32]), (taps - 1) * dilation
    inputs, out = (1, channels) if short else (channels, 3)
    tensors = {
        "x": lying(rng, batch, channels, length, *others, dtype=dtype),
        "weight": tensor(out, inputs, taps, *[3] * len(others), dtype=of_weight, scale=(taps * inputs) ** -0.5),
    }
    tensors |= {"bias": tensor(out, dtype=of_weight)} if rng.random() < 0.6 else {}
    keys = {"groups": channels if short else 1, "padding": ["causal", *["same"] * len(others)], "recompute": True}
    keys |= {"dilation": dilation, "flip": rng.random() < 0.3, "activation": rng.choice(SMOOTH)}
    whole = rng.choice([torch.int32, torch.int64])
    if decodes:
        slots = rng.random() < 0.5
        tensors["state"] = lying(rng, batch + 2 * slots, channels, kept + rng.choice([0, 1, 5]), *others, dtype=dtype)
        tensors |= {"state_slots": integers(*rng.sample(range(-2, batch + 4), batch), dtype=whole)} if slots else {}
        if rng.random() < 0.5:
            tensors["state_positions"] = integers(
                *(rng.choice([0, 3, 2**31 - 1, -4]) for _ in range(batch)), dtype=whole
            )
        return tensors, keys
    if rng.random() < 0.6:
        ids = [[rng.choice([-3, -1, 0, 0, 0, 1, 1, 7]) for _ in range(length)] for _ in range(batch)]
        tensors["sequence_ids"] = integers(*(sorted(row) if rng.random() < 0.5 else row for row in ids), dtype=whole)
    if kept and rng.random() < 0.6:
        tensors["prefix"] = lying(rng, batch, channels, rng.choice([kept, rng.randint(1, kept)]), *others, dtype=dtype)
    if not short and "prefix" not in tensors and "sequence_ids" in tensors and rng.random() < 0.5:
        return tensors, keys | {"padding": "same"}
    return tensors, keys | {"return_prefix": rng.random() < 0.5}


def check(seed, short, decodes):
    tensors, keys = drawn(seed, short, decodes)
    rng, x = random.Random(seed), tensors["x"]
    leaves = {name: one.requires_grad_() for name, one in tensors.items() if one.is_floating_point() and not decodes}
    wide = {name: one.detach().double().requires_grad_() for name, one in leaves.items()}
    expected = reference_sequences.evaluate(**tensors | wide, **keys)
    with convgen.trace() as calls:
        got = convgen.conv(**tensors, **keys)
    got, expected = (one if isinstance(one, tuple) else (one,) for one in (got, expected))
    assert {one.dtype for one in got} == {x.dtype}
    assert_close(got[0], expected[0])
    if decodes or keys.get("return_prefix"):
        assert torch.equal((tensors["state"] if decodes else got[1]).double(), expected[1])
    if not decodes:
        pairs = [(one, want) for one, want in zip(got, expected, strict=True) if one.numel()]
        sent = [lying(rng, *one.shape, dtype=x.dtype) for one, _ in pairs]
        grads = torch.autograd.grad([one for one, _ in pairs], list(leaves.values()), sent)
        wanted = torch.autograd.grad([one for _, one in pairs], list(wide.values()), [one.double() for one in sent])
        for name, grad, want in zip(leaves, grads, wanted, strict=True):
            assert_close(grad, want, f"gradient of {name}")
    return calls


CASES = [(True, False, 24), (True, True, 16), (False, False, 6), (False, True, 4)]


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    ("seed", "short", "decodes"),
    [
        pytest.param(seed, short, decodes, marks=[pytest.mark.long] * (seed >= count))
        for short, decodes, count in CASES
        for seed in range(8 * count)
    ],
)
def test_random_layers_match_the_reference(backend, seed, short, decodes):
    (call,) = check(seed, short, decodes)
    assert call.backend == backend
    tensors, keys = drawn(seed, short, decodes)
    has_kernels = (tensors["weight"].shape[2] - 1) * keys["dilation"] <= 8 and tensors.get(
        "state", tensors["x"]
    ).numel()
    if short and backend == "triton" and has_kernels:
        assert call.schedule == ("decoding" if decodes else "sequence")


@pytest.mark.usefixtures("backend")
def test_ids_keep_packed_sequences_apart_as_separate_calls_would():
    x, weight, lengths = tensor(1, 6, 12), tensor(4, 6, 3), [5, 1, 6]
    ids = torch.arange(3, device=DEVICE).repeat_interleave(integers(*lengths))[None]
    apart = torch.cat([F.conv1d(part, weight.double(), padding=1) for part in x.double().split(lengths, 2)], 2)
    assert_close(convgen.conv(x, weight, padding="same", sequence_ids=ids), apart)
    assert_close(convgen.conv(x.mT, weight, padding="same", sequence_ids=ids, channel_axis=-1).mT, apart)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_has_its_gradient(activation):
    x, weight = tensor(1, 3, 9, scale=3).requires_grad_(), tensor(3, 1, 3).requires_grad_()
    got = convgen.conv(x, weight, **SHORT, activation=activation, recompute=True)
    expected = reference_sequences.evaluate(x, weight, **SHORT, activation=activation)
    assert_close(got, expected)
    for grads in zip(*(torch.autograd.grad(one.sum(), (x, weight)) for one in (got, expected)), strict=True):
        assert_close(*grads)


@pytest.mark.parametrize("length", [8, 9])
@pytest.mark.usefixtures("backend")
def test_extreme_values_reach_only_their_own_windows(length):
    x, weight = tensor(1, 4, length), tensor(4, 1, 3).abs()
    x[0, 0, -1], x[0, 1, 0], x[0, 2], x[0, 3] = torch.inf, torch.nan, -1e4, 1e4
    leaves = (x.requires_grad_(), weight.requires_grad_())
    for activation, function in ((None, lambda y: y), ("silu", F.silu)):
        got = convgen.conv(*leaves, **SHORT, activation=activation, recompute=True)
        expected = function((F.pad(x, (2, 0)).unfold(2, 3, 1) * weight).sum(3))
        found = [(one, *torch.autograd.grad(one.sum(), leaves)) for one in (got, expected)]
        torch.testing.assert_close(*found, equal_nan=True)


@pytest.fixture
def plans(monkeypatch):
    launched, real = [], Launcher.__call__
    monkeypatch.setattr(Launcher, "__call__", lambda self, tensors: (launched.append(self.plan), real(self, tensors)))
    return launched


def test_the_backward_pass_keeps_only_the_inputs_and_takes_two_launches(plans):
    x, weight, bias = (one.requires_grad_() for one in (tensor(2, 64, 200), tensor(64, 1, 4), tensor(64)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: (saved.append(one.data_ptr()), one)[1], lambda one: one):
        result = convgen.conv(x[:, :4], weight[:4], bias[:4], **SHORT, activation="silu", recompute=True)
    assert saved == [x.data_ptr(), weight.data_ptr(), bias.data_ptr()]
    result.sum().backward()
    assert [[launch.kernel.template for launch in plan.launches] for plan in plans] in (
        [["sequence"], ["sequence_grad"]],
        [["sequence"], ["sequence_grad", "reduce"]],
    )


def test_repeated_steps_on_the_short_way_go_on_changing_the_state(plans):
    x, weight, state = tensor(2, 4, 6), tensor(4, 1, 3), torch.zeros(2, 4, 3, device=DEVICE)
    steps = [convgen.conv(token.clone(), weight, **SHORT, state=state) for token in x.split(1, 2)]
    assert_close(torch.cat(steps, 2), F.conv1d(F.pad(x, (2, 0)).double(), weight.double(), groups=4))
    assert torch.equal(state, x[..., 3:]) and state._version >= 6 and [len(plan.launches) for plan in plans] == [1] * 6


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_under_autocast_changes_the_callers_state(dtype):
    x, state = tensor(2, 4, 1), torch.zeros(2, 4, 2, device=DEVICE, dtype=dtype)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert convgen.conv(x, tensor(4, 1, 3), **SHORT, state=state).dtype == dtype
    assert torch.equal(state[..., 1:], x.to(dtype))


@pytest.mark.usefixtures("backend")
def test_a_step_on_a_pool_exports_for_any_batch():
    class Step(torch.nn.Module):
        def forward(self, x, weight, state, slots):
            return convgen.conv(x, weight, **SHORT, state=state, state_slots=slots)

    torch.backends.cudnn.conv.fp32_precision = "tf32"  # an export reads the older setting, which needs this
    weight, state, rows = tensor(4, 1, 3), tensor(6, 4, 2), {0: torch.export.Dim("rows")}
    given = (tensor(3, 4, 1), weight, state.clone(), integers(0, 1, 2))
    program = torch.export.export(Step(), given, dynamic_shapes=(rows, None, None, rows)).module()
    x, slots, other = tensor(2, 4, 1), integers(5, -1), state.clone()
    torch.testing.assert_close((program(x, weight, state, slots), state), (Step()(x, weight, other, slots), other))


@pytest.mark.usefixtures("backend")
def test_a_nan_in_an_operands_padding_reaches_no_gradient():
    weight, skip, gate = tensor(4, 1, 3).requires_grad_(), tensor(2, 4, 4), tensor(4)
    skip[..., 3] = gate[3] = torch.nan
    keys = {"residual": skip, "epilogue": "y / gate", "operands": {"gate": gate}, "activation": "silu"}
    convgen.conv(tensor(2, 4, 4), weight, **SHORT, **keys, sequence_ids=integers(*[[0, 0, 0, -1]] * 2)).sum().backward()
    assert weight.grad.isfinite().all()


@pytest.mark.usefixtures("backend")
def test_a_layer_whose_input_needs_no_gradient_still_has_its_one_backward_pass():
    weight = tensor(2, 1, 3, dtype=torch.float64).requires_grad_()
    with convgen.trace() as calls:
        convgen.conv(tensor(4, 2, 2, dtype=torch.float64), weight, **SHORT, recompute=True).sum().backward()
    assert [call.pass_name for call in calls] == ["forward", "grad_input"]


def packed(x, weight, bias, prefix):
    ids = integers([0, 0, 1, 1, 1], [-1, 2, 2, 2, 3])
    return convgen.conv(
        x, weight, bias, **SHORT, activation="silu", sequence_ids=ids, prefix=prefix, return_prefix=True
    )


def small():
    return [tensor(*shape, dtype=torch.float64).requires_grad_() for shape in ((2, 2, 5), (2, 1, 3), (2,), (2, 2, 2))]


@pytest.mark.usefixtures("backend")
def test_second_derivatives_and_transforms():
    given = small()
    assert torch.autograd.gradgradcheck(packed, given, fast_mode=True)
    assert torch.autograd.gradcheck(packed, given, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    loss = lambda *tensors: sum(one.sin().sum() for one in packed(*tensors))  # noqa: E731
    expected = torch.autograd.grad(loss(*given), given)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1, 2, 3))(*given), expected)
    torch.testing.assert_close(torch.autograd.grad(checkpoint(loss, *given, use_reentrant=False), given), expected)
    mapped = torch.vmap(loss, (0, None, None, None))(torch.stack([given[0], -given[0]]), *given[1:])
    torch.testing.assert_close(mapped[0], loss(*given))


def test_one_graph_serves_every_length_with_the_same_kernels(plans):
    def layer(x, weight, ids, prefix):
        y, later = convgen.conv(
            x, weight, **SHORT, activation="silu", sequence_ids=ids, prefix=prefix, return_prefix=True
        )
        return y.sum() + later.square().sum()

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (9, 14):
        given = (
            tensor(2, 4, length),
            tensor(4, 1, 3),
            torch.arange(length, device=DEVICE).repeat(2, 1) // 4,
            tensor(2, 4, 2),
        )
        leaves = [one.requires_grad_() for one in given if one.is_floating_point()]
        plans.clear()
        with torch.compiler.set_stance("default" if length == 9 else "fail_on_recompile"):
            got = torch.autograd.grad(compiled(*given), leaves)
        assert [plan.main.kernel.template for plan in plans] == ["sequence", "sequence_grad"]
        torch.testing.assert_close(got, torch.autograd.grad(layer(*given), leaves))


@pytest.mark.usefixtures("backend")
def test_fusing_moves_no_reader_of_a_state_past_its_step():
    def step(x, weight, state):
        before = convgen.conv(state, weight, **SHORT)
        y = convgen.conv(x, weight, **SHORT, state=state)
        return F.relu(before), F.silu(y)

    x, weight, state = tensor(2, 4, 1), tensor(4, 1, 3), tensor(2, 4, 3)
    other = state.clone()
    got = torch.compile(step, backend=convgen.fusing("aot_eager"), fullgraph=True)(x, weight, state)
    torch.testing.assert_close((*got, state), (*step(x, weight, other), other))


def test_an_exported_program_has_only_a_plain_convolution():
    class Model(torch.nn.Module):
        def forward(self, *given):
            return packed(*given)

    torch.backends.cudnn.conv.fp32_precision = "tf32"  # an export reads the older setting, which needs this
    given = tuple(one.detach() for one in small())
    program = torch.export.export(Model(), given)
    assert "convgen.conv." in str(program.graph) and "convgen.sequence" not in str(program.graph)
    torch.testing.assert_close(program.module()(*given), packed(*given))


@pytest.mark.usefixtures("backend")
def test_nothing_reads_a_value_on_the_host():
    """So a CUDA graph can capture it. Meta tensors have no values, and a mode sees each attempt."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, arguments=(), keys=None):
            assert not {torch.Tag.data_dependent_output} & set(operator.tags), operator
            return operator(*arguments, **keys or {})

    given = {"x": tensor(2, 4, 2), "weight": tensor(4, 1, 3), "state": tensor(3, 4, 3)}
    given |= {"state_slots": integers(2, -1), "state_positions": integers(1, 5)}
    with Watching():
        convgen.conv(**given, **SHORT)
    assert convgen.conv(**{name: one.to("meta") for name, one in given.items()}, **SHORT).shape == (2, 4, 2)


@pytest.mark.usefixtures("backend")
def test_an_empty_batch_and_an_empty_pool():
    x, weight = tensor(0, 4, 5).requires_grad_(), tensor(4, 1, 3).requires_grad_()
    result, later = convgen.conv(x, weight, **SHORT, return_prefix=True)
    assert later.shape == (0, 4, 2) and not torch.autograd.grad(result.sum(), weight)[0].any()
    assert not convgen.conv(
        tensor(1, 4, 1), weight.detach(), **SHORT, state=tensor(0, 4, 2), state_slots=integers(0)
    ).any()


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        (r"sequence_ids has shape \(5,\).* Use \(2, 5\)", lambda: {"sequence_ids": integers(*range(5))}),
        ("sequence_ids has dtype torch.float32", lambda: {"sequence_ids": tensor(2, 5)}),
        ("one result for each token", lambda: {"sequence_ids": integers([0] * 5, [0] * 5), "stride": 2}),
        ('return_prefix needs padding = "causal"', lambda: {"return_prefix": True, "padding": 1}),
        ("1 columns is too short", lambda: {"state": tensor(2, 4, 1)}),
        (r"state has shape \(3, 4, 2\)", lambda: {"state": tensor(3, 4, 2)}),
        ("state has dtype", lambda: {"state": tensor(2, 4, 2).half()}),
        ("state is expanded", lambda: {"state": tensor(1, 4, 2).expand(2, -1, -1)}),
        ("state_slots says where", lambda: {"state_slots": integers(0, 1)}),
        (r"state_positions has shape \(1,\)", lambda: {"state": tensor(2, 4, 2), "state_positions": integers(0)}),
        ("state cannot be combined with prefix", lambda: {"state": tensor(2, 4, 2), "prefix": tensor(2, 4, 2)}),
        ("recompute cannot be combined with moments", lambda: {"recompute": True, "moments": "batch"}),
        ("has no gradient", lambda: {"state": tensor(2, 4, 2), "bias": tensor(4).requires_grad_()}),
    ],
)
@pytest.mark.usefixtures("backend")
def test_a_call_that_does_not_fit_is_refused_and_changes_no_state(words, keys):
    keys = keys()
    before = keys["state"].clone() if "state" in keys else None
    with pytest.raises(SpecError, match=words):
        convgen.conv(tensor(2, 4, 5), tensor(4, 1, 3), **SHORT | keys)
    assert before is None or torch.equal(keys["state"], before)


def test_a_stream_takes_recompute_and_refuses_the_rest():
    x, weight, stream, chunks = tensor(1, 4, 9), tensor(4, 1, 3), convgen.Stream(), []
    for chunk in x.split([1, 5, 3], 2):
        with stream:
            chunks.append(convgen.conv(chunk, weight, **SHORT, recompute=True))
    assert_close(torch.cat(chunks, 2), F.conv1d(F.pad(x, (2, 0)).double(), weight.double(), groups=4))
    with pytest.raises(SpecError, match="cannot go with return_prefix"), convgen.Stream():
        convgen.conv(x, weight, **SHORT, return_prefix=True)
