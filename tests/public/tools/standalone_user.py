"""A user's program where convgen is not installed. `renamed` and `library.inner` are copies of one package."""

import sys

import torch
import torch.nn.functional as F
from torch.fx.experimental import _config

sys.modules["convgen"] = None

import renamed  # noqa: E402
from library import inner  # noqa: E402

PLACE = "cpu" if renamed._launching.INTERPRETED else "cuda"
torch.backends.cudnn.conv.fp32_precision = "ieee"
torch.manual_seed(0)
_config.use_duck_shape = False  # sizes that happen to be equal may differ later


def stem(x, weight, bias, gain):
    pads = [cells for size in x.shape[:1:-1] for cells in (size % 2, 1)]
    return F.silu(F.conv2d(F.pad(x, pads), weight, bias, stride=2) * gain)


# For each op: PyTorch's way, the dtype, a listed input, two others, and the shapes of the other arguments.
OPS = {
    "stem": (stem, torch.bfloat16, [(2, 8, 12, 12), (3, 8, 7, 10), (2, 8, 9, 5)], [(16, 8, 3, 3), (16,), (16, 1, 1)]),
    "causal": (
        lambda x, weight, bias: F.silu(F.conv1d(F.pad(x, (3, 0)), weight, bias, groups=16)),
        torch.float32,
        [(2, 16, 32), (3, 16, 5), (2, 16, 9)],
        [(16, 1, 4), (16,)],
    ),
    "up": (
        lambda x, weight: F.conv_transpose3d(x, weight, stride=2, padding=1, output_padding=1),
        torch.float32,
        [(1, 8, 2, 2, 3), (2, 8, 3, 2, 2), (3, 8, 2, 3, 2)],
        [(8, 4, 3, 3, 3)],
    ),
    "pool": (lambda x: F.max_pool2d(x, 3, 2, 1), torch.float32, [(2, 8, 12, 12), (3, 5, 7, 4), (2, 5, 6, 9)], []),
}


def check(name, op, shape, turned):
    expected_of, dtype, _, others = OPS[name]
    given = [torch.randn(one, device=PLACE).to(dtype) for one in (shape, *others)]
    if turned != (name == "stem"):
        given[0] = given[0].movedim(1, -1).contiguous().movedim(-1, 1)
    wide = [one.double().requires_grad_() for one in given]
    tensors = [one.requires_grad_() for one in given]
    got = op(*tensors[:3], **({"gain": tensors[3]} if name == "stem" else {}))
    assert (got.stride(1) == 1) == (given[0].stride(1) == 1)
    expected, sent = expected_of(*wide), torch.randn_like(got)
    grads = torch.autograd.grad(got, tensors, sent), torch.autograd.grad(expected, wide, sent.double())
    for one, want in ((got, expected), *zip(*grads, strict=True)):
        assert one.dtype == dtype and one.shape == want.shape
        assert (one - want).abs().max() <= (1.2e-2 if dtype == torch.bfloat16 else 2e-5) * want.abs().max(), (
            name,
            shape,
        )


for name, (_, _, (listed, *others), _) in OPS.items():
    check(name, getattr(renamed, name), listed, turned=False)
    check(name, getattr(inner, name), others[0], turned=True)
    compiled = torch.compile(getattr(inner, name), backend="aot_eager", fullgraph=True, dynamic=True)
    check(name, compiled, others[0], turned=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(name, compiled, others[1], turned=False)

# One tensor as two arguments.
x, weight = (torch.randn(shape, device=PLACE, requires_grad=True) for shape in ((1, 16, 4), (16, 1, 4)))
twice = torch.compile(lambda x, weight: inner.skip(x, weight, x), backend="aot_eager", fullgraph=True)
results = twice(x, weight), F.conv1d(F.pad(x, (3, 0)), weight, groups=16) + x
torch.testing.assert_close(*(torch.autograd.grad(one.sin().sum(), x) for one in results), rtol=1e-4, atol=1e-4)
assert not [name for name, module in sys.modules.items() if name.startswith("convgen") and module]
