"""`convgen.Stream`: chunks of any length give the whole input's result."""

import contextlib
import gc
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import convgen
from tests.public.pieces import cases
from tests.support import DEVICE, tensor


def streamed(model, chunks, stream=None):
    stream, results = stream or convgen.Stream(), []
    for chunk in chunks:
        with stream:
            results.append(model(chunk))
    return torch.cat(results, 2)


def positions(case, cells):
    """That so many cells complete, by the op on those alone."""
    plain = {name: one for name, one in case.tensors.items() if name in ("x", "weight")}
    keys = {key: value for key, value in case.keys.items() if key not in ("prologue", "epilogue")}
    try:
        with convgen.backend("torch"):
            cut = plain | {"x": plain["x"].narrow(case.axis(2), 0, cells)}
            return cases.Case(case.op, cut, keys, case.last)(cut)[0].shape[case.axis(2)]
    except convgen.SpecError:
        return 0


def check_in_chunks(seed):
    case, rng, stream = cases.draw(seed, causal=True, device=DEVICE), random.Random(seed), convgen.Stream()
    axis, ends = case.axis(2), [0]
    while ends[-1] < (size := case.tensors["x"].shape[axis]):
        ends.append(min(ends[-1] + rng.choice((0, 1, 1, 2, 3, 30)), size))
    steps = []
    with torch.set_grad_enabled(seed % 4 > 0):
        for start, end in itertools.pairwise(ends):
            first, last, given = positions(case, start), positions(case, end), dict(case.tensors)
            for name in given.keys() & {"x", "shift"}:
                given[name] = given[name].narrow(axis, start, end - start)
            for name in given.keys() & {"residual", "skip"}:
                given[name] = given[name].narrow(axis - (name == "skip"), first, last - first)
            with stream:
                steps.append(case(given))
    got = [torch.cat(parts, axis) for parts in zip(*steps, strict=True)]
    with convgen.backend("torch"):
        expected = list(case(case.tensors))
    torch.testing.assert_close(got, expected, equal_nan=True, msg=lambda text: f"{case.op} {case.keys} {ends}: {text}")
    if seed % 4:
        grads = (cases.gradients(results, case.tensors.values()) for results in (got, expected))
        torch.testing.assert_close(*grads, equal_nan=True)


@pytest.mark.parametrize("first", range(0, 240, 60))
def test_random_causal_ops_on_pytorch(first):
    with convgen.backend("torch"):
        for seed in range(first, first + 60):
            check_in_chunks(seed)


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(6, 120))])
def test_random_causal_ops_on_kernels(seed):
    check_in_chunks(seed)


def codec():
    layer = convgen.nn
    return nn.Sequential(
        layer.Conv(1, 4, 5, dims=1, padding="causal", padding_mode="reflect"),
        nn.ELU(),
        layer.Conv(4, 4, 4, dims=1, stride=2, padding=[(2, 0)]),
        layer.AvgPool(2, dims=1),
        layer.Conv(4, 4, 3, dims=1, dilation=2, groups=4, padding="causal"),
        layer.ConvTranspose(4, 1, 8, dims=1, stride=4, padding="causal"),
    ).to(DEVICE, torch.float64)


def codec_in_pytorch(model, x):
    first, _, down, _, middle, up = model
    x = F.elu(F.conv1d(F.pad(x, (4, 0), "reflect"), first.weight, first.bias))
    x = F.avg_pool1d(F.conv1d(F.pad(x, (2, 0)), down.weight, down.bias, 2), 2)
    x = F.conv1d(F.pad(x, (4, 0)), middle.weight, middle.bias, dilation=2, groups=4)
    return F.conv_transpose1d(x, up.weight, up.bias, 4)[..., :-4]


def test_a_codec_gives_the_whole_result_and_its_gradients(backend):
    model, x = codec(), tensor(2, 1, 48, dtype=torch.float64).requires_grad_()
    with convgen.trace() as calls:
        results = [streamed(model, x.split([1, 1, 3, 1, 37, 5], 2)), codec_in_pytorch(model, x)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(cases.gradients([one], [x, *model.parameters()]) for one in results))
    assert {call.backend for call in calls} == {backend}


@pytest.mark.usefixtures("backend")
def test_a_video_decoder_takes_its_first_frame_alone():
    weights = [tensor(3, 3, 3, 3, 3, dtype=torch.float64, scale=0.2) for _ in range(2)]
    keys = {"padding": ("causal", 1, 1), "padding_mode": ("replicate", "zeros", "zeros")}

    def decoder(x):
        x = convgen.conv(x, weights[0], **keys, activation="silu", residual=x)
        return convgen.conv(x, weights[1], **keys, upsample=2)

    def padded(x):
        return F.pad(F.pad(x, (0, 0, 0, 0, 2, 0), "replicate"), (1, 1, 1, 1))

    x = tensor(1, 3, 9, 2, 3, dtype=torch.float64, channels_last=True)
    first = F.silu(F.conv3d(padded(x), weights[0]) + x)
    got = streamed(decoder, x.split([1, 1, 7], 2))
    torch.testing.assert_close(got, F.conv3d(padded(F.interpolate(first, scale_factor=2)), weights[1]))
    assert got.is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.usefixtures("on_torch")
class TestOnPytorch:
    @pytest.fixture
    def on_torch(self, monkeypatch):
        monkeypatch.setenv("CONVGEN_BACKEND", "torch")

    @pytest.mark.parametrize("how", ["eager", "checkpointed", "autocast"])
    def test_a_converted_model(self, how):
        first = nn.ReplicationPad1d((2, 0)), nn.Conv1d(2, 3, 3, stride=2), nn.ReLU()
        model = nn.Sequential(*first, nn.ConstantPad1d((1, 0), 0.5), nn.MaxPool1d(3, 1), nn.ConvTranspose1d(3, 2, 2, 2))
        model, x = model.to(DEVICE), tensor(1, 2, 31).requires_grad_()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=how == "autocast"):
            expected, run = model(x), convgen.convert(model)
            if how == "checkpointed":
                run = lambda chunk: checkpoint(model, chunk, use_reentrant=False)  # noqa: E731
            got = streamed(run, x.split([10, 10, 1, 10], 2))
        torch.testing.assert_close(got, expected)
        if how != "autocast":
            torch.testing.assert_close(*(cases.gradients([one], [x, *model.parameters()]) for one in (got, expected)))

    @pytest.mark.parametrize(
        "how", ["unbatched", "twice", "activated", "transposed", "outside a checkpoint", "overridden"]
    )
    def test_an_earlier_pad_counts_for_the_first_chunk_alone(self, how):
        weight, x = tensor(2, 2, 3, 3).requires_grad_(), tensor(1, 2, 9, 3)

        def layer(x):
            return F.max_pool2d(F.conv2d(x, weight), 1) if how == "overridden" else convgen.functional.conv2d(x, weight)

        def model(x):
            if how in ("unbatched", "overridden"):
                return layer(F.pad(x[0], (0, 0, 2, 0)))[None]
            x = F.pad(x.mT, (2, 0)).mT if how == "transposed" else F.pad(x, (0, 0, 2, 0))
            x = F.pad(x, (1, 1, 0, 0), "reflect") if how == "twice" else x.sigmoid() * x if how == "activated" else x
            return checkpoint(layer, x, use_reentrant=False) if "checkpoint" in how else layer(x)

        expected = model(x)
        with convgen.override() if how == "overridden" else contextlib.nullcontext():
            got = streamed(model, x.split([1, 4, 4], 2))
        torch.testing.assert_close(*([one, *cases.gradients([one], [weight])] for one in (got, expected)))

    def test_a_compiled_model_streams_unless_its_graph_could_hide_a_pad(self):
        model = nn.Sequential(
            convgen.nn.Conv(2, 2, 3, dims=1, padding="causal"), convgen.convert(nn.Conv1d(2, 2, 2, 2))
        )
        compiled, x = torch.compile(model.to(DEVICE), backend="aot_eager"), tensor(1, 2, 10)
        compiled(x[..., :5])  # this graph has no state, and must not serve the stream
        torch.testing.assert_close(streamed(compiled, x.split(5, 2)), model(x))
        padded = torch.compile(lambda x: convgen.conv(F.pad(x, (2, 0)), model[0].weight), backend="aot_eager")
        with pytest.raises(convgen.SpecError, match="would hide"):
            streamed(padded, [x])

    def test_a_converted_layer_that_looks_ahead_is_not_left_to_pytorch(self):
        for layer in (nn.Conv1d(2, 2, 3, padding=1), nn.AvgPool1d(3, padding=1)):
            with pytest.raises(convgen.SpecError, match="looks ahead"):
                streamed(convgen.convert(layer.to(DEVICE)), [tensor(1, 2, 8)])

    @pytest.mark.parametrize("trains", [False, True])
    def test_it_holds_no_chunk_and_no_more_as_steps_go_by(self, trains):
        model, stream, alive = codec().requires_grad_(trains), convgen.Stream(), []
        for _ in range(120):
            chunk = tensor(1, 1, 1, dtype=torch.float64).requires_grad_(trains)
            alive.append(weakref.ref(chunk))
            streamed(model, [chunk], stream)
        del chunk
        gc.collect()
        assert not any(one() is not None for one in alive[: 80 if trains else None])

    def test_a_chunks_memory_may_be_filled_again(self):
        model, x, stream = codec(), tensor(1, 1, 32, dtype=torch.float64), convgen.Stream()
        buffer = x[..., :8].clone()
        with torch.no_grad():
            torch.testing.assert_close(streamed(model, map(buffer.copy_, x.split(8, 2)), stream), model(x))
            stream.reset()
            torch.testing.assert_close(streamed(model, [x, x], stream), model(torch.cat([x, x], 2)))

    def test_each_chunk_can_have_its_own_backward_pass_after_detach(self):
        model, stream = codec(), convgen.Stream()
        chunks = [tensor(1, 1, cells, dtype=torch.float64).requires_grad_() for cells in (1, 8)]
        for chunk in chunks:
            chunks[0].grad = None
            streamed(model, [chunk], stream).sum().backward()
            stream.detach()
        assert chunks[0].grad is None and chunks[1].grad.any()

    def test_a_step_that_differs_is_refused_and_the_state_stays(self):
        a, b = (convgen.nn.Conv(2, 2, 3, dims=1, padding="causal").to(DEVICE) for _ in range(2))
        x, stream = tensor(2, 2, 9), convgen.Stream()
        first = streamed(lambda x: b(a(x)), [x[..., :4]], stream)
        for words, model in {
            "a batch of 1, but it had 2": lambda x: b(a(x)[:1]),
            "a channel count of 1": lambda x: convgen.conv(x[:, :1], a.weight[:, :1], padding="causal"),
            "call 1 of this step has the weight of call 2": lambda x: a(b(x)),
            "made 1 calls": a,
            "more calls": lambda x: b(b(a(x))),
            "the op max_pool": lambda x: convgen.max_pool(a(x), 2),
            "earlier chunks had torch.float32": lambda x: convgen.conv(x.double(), a.weight.double(), padding="causal"),
            "cannot be reset": lambda _: stream.reset(),
            "cannot be entered again": lambda x: streamed(a, [x], stream),
        }.items():
            with pytest.raises(convgen.SpecError, match=words):
                streamed(model, [x[..., 4:]], stream)
        rest = streamed(lambda x: b(a(x)), [x[..., 4:]], stream)
        torch.testing.assert_close(torch.cat([first, rest], 2), b(a(x)))


@pytest.mark.parametrize(
    ("words", "op"),
    [
        ("looks ahead", lambda x, w: convgen.conv(x, w, padding=1)),
        ('"same" with a stride', lambda x, w: convgen.conv(x, w, padding="same", stride=2)),
        (r"padded by \(1, 1\)", lambda x, w: convgen.conv(F.pad(x, (1, 1)), w)),
        ("in a circle", lambda x, w: convgen.conv(F.pad(x, (2, 0), "circular"), w)),
        ("hides its axes", lambda x, w: convgen.conv(F.pad(x, (2, 0))[..., ::2], w)),
        ("circular", lambda x, w: convgen.conv(x, w, padding="causal", padding_mode="circular")),
        ("moments", lambda x, w: convgen.conv(x, w, padding="causal", moments="batch")),
        ("prefix", lambda x, w: convgen.conv(x, w, padding="causal", prefix=x[..., :2])),
        ("last 1 cells", lambda x, w: convgen.conv_transpose(x, w, stride=2)),
        ("output_size", lambda x, w: convgen.conv_transpose(x, w, stride=3, output_size=24)),
        ("ceil_mode", lambda x, _: convgen.max_pool(x, 3, ceil_mode=True)),
        ("whole input's size", lambda x, _: convgen.adaptive_avg_pool(x, 1)),
        (r"residual has shape \(1, 2, 8\)", lambda x, w: convgen.conv(x, w, residual=x)),
        ("a graph cannot hold", lambda x, _: make_fx(convgen.nn.MaxPool(2, dims=1), tracing_mode="fake")(x)),
    ],
)
def test_what_needs_the_future_is_refused(words, op):
    with pytest.raises(convgen.SpecError, match=words), convgen.Stream():
        op(tensor(1, 2, 8), tensor(2, 2, 3))


def test_no_long_chunk_is_joined_to_its_past():
    model, x, stream = codec(), tensor(1, 1, 512, dtype=torch.float64), convgen.Stream()
    streamed(model, [x[..., :19]], stream)
    with torch.profiler.profile(record_shapes=True, profile_memory=True) as profile, stream:
        model(x)
    joins = [
        event.cpu_memory_usage + event.device_memory_usage for event in profile.events() if event.name == "aten::cat"
    ]
    assert joins and max(joins) <= 512
