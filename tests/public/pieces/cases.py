"""Random ops on one input, for the tests that give it to them in pieces."""

import random
from dataclasses import dataclass

import torch

import convgen

OPS = ("conv", "conv", "conv", "conv_transpose", "conv_transpose", "max_pool", "avg_pool", "lp_pool")


@dataclass
class Case:
    op: str
    tensors: dict  # x, then what else has a gradient, with the channels second
    keys: dict
    last: bool  # whether the call has the channels on its last axis

    def __call__(self, tensors):
        """Its results, as a tuple."""
        given = {name: one for name, one in tensors.items() if name in ("x", "weight", "bias", "residual")}
        operands = {name: one for name, one in tensors.items() if name not in given}
        more = {"operands": operands} if operands else {}
        found = getattr(convgen, self.op)(**given, **more, **self.keys, channel_axis=-1 if self.last else 1)
        return found if isinstance(found, tuple) else (found,)

    def axis(self, number):
        """Where the call has that axis."""
        return number - 1 if self.last and number else number


def draw(seed, causal, device="cpu"):
    """With `causal`, a stream can run it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        case = _attempt(rng, causal, device)
        try:
            with convgen.backend("torch"):
                shape = case(case.tensors)[0].shape
        except convgen.SpecError:
            continue
        if "weight" in case.tensors and rng.random() < 0.5:
            _fuse(case, shape, rng, causal)
        for one in case.tensors.values():
            one.requires_grad_()
        return case


def _attempt(rng, causal, device):
    op, dims, last = rng.choice(OPS), rng.choice((1, 1, 2) if causal else (2, 2, 3)), rng.random() < 0.3
    kernel, stride, dilation = (
        [rng.choice(some) for _ in range(dims)] for some in ((1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 2))
    )
    pads = [
        rng.choice(["same", "causal", "valid", *((rng.randint(-1, 6), rng.randint(-1, 6)) for _ in range(3))])
        for _ in kernel
    ]
    if causal:
        overlap = (kernel[0] - 1) * dilation[0] + 1 - stride[0]
        after = overlap + rng.choice((0, 0, 2)) if op == "conv_transpose" else rng.choice((0, 0, -2))
        pads[0] = rng.choice(("causal", (rng.randint(-1, 7), after)))
    keys = {"stride": stride, "dilation": dilation, "padding": pads}
    sizes = [rng.choice((3, 7, 40) if causal and not index else (1, 2, 4, 5, 8, 11)) for index in range(dims)]
    x = torch.randn(rng.choice((1, 3)), 2, *sizes, dtype=torch.float64, device=device)
    tensors = {"x": x.movedim(1, -1).contiguous() if last else x}
    if op.startswith("conv"):
        tensors |= {"weight": x.new_empty(2, 2, *kernel).normal_(), "bias": x.new_empty(2).normal_()}
    else:
        keys |= {"kernel_size": kernel, "ceil_mode": not causal and rng.random() < 0.4}
    if op == "conv":
        modes = ("zeros", "zeros", "reflect", "replicate", "circular")
        keys["padding_mode"] = [rng.choice(modes[: 5 - (causal and not index)]) for index in range(dims)]
        keys["upsample"] = [rng.choice((1, 1, 1, 2, 3)) for _ in kernel]
    elif op == "conv_transpose" and not causal:
        keys["output_padding"] = [rng.randrange(step) for step in stride]
    elif op == "max_pool":
        keys["return_indices"] = rng.random() < 0.5
    elif op == "avg_pool":
        keys["count_include_pad"] = rng.random() < 0.5
    return Case(op, tensors, keys, last)


def _fuse(case, shape, rng, causal):
    x = case.tensors["x"]
    per_sample = [1] * x.ndim
    per_sample[0], per_sample[-1 if case.last else 1] = len(x), 2
    shapes = {"residual": shape, "skip": shape[1:], "gain": per_sample, "shift": x.shape}
    case.tensors |= {name: x.new_empty(own).normal_() for name, own in shapes.items()}
    case.keys |= {"prologue": "tanh(x * gain + shift)", "epilogue": "y * gain + skip", "activation": "relu"}
    if not causal:
        case.keys["moments"] = rng.choice((None, "batch", "instance"))


def gradients(results, tensors):
    """Of a loss that weighs every finite cell differently."""
    floats = (one for one in results if one.is_floating_point())
    return torch.autograd.grad(sum(one.nan_to_num(0, 0, 0).sin().sum() for one in floats), list(tensors))
