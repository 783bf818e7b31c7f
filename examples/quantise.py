"""Trains a small classifier, quantises it to int8 and to FP8, and reports the error of each against bfloat16.

python examples/quantise.py
"""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import convgen

CLASSES = 8
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}


def gratings(count: int, side: int) -> tuple[Tensor, Tensor]:
    """Noisy stripes, and the class of their direction."""
    labels, cells = torch.randint(CLASSES, (count,)), torch.arange(side)
    angle = (labels * torch.pi / CLASSES).view(-1, 1, 1, 1)
    waves = (angle.cos() * cells + angle.sin() * cells[:, None] + 6 * torch.rand(count, 3, 1, 1)).sin()
    return (waves + torch.randn_like(waves)).contiguous(memory_format=torch.channels_last), labels


def network() -> nn.ModuleList:
    """A strided, a depthwise, a dense and a grouped layer, and one that gives the scores."""
    return nn.ModuleList(
        [
            nn.Conv2d(3, 32, 3, stride=2, padding=1),
            nn.Conv2d(32, 32, 3, padding=1, groups=32),
            nn.Conv2d(32, 64, 3, stride=2, padding=1),
            nn.Conv2d(64, 64, 3, padding=1, groups=2),
            nn.Conv2d(64, CLASSES, 1),
        ]
    ).to(memory_format=torch.channels_last)


def activations(layers: nn.ModuleList, x: Tensor) -> list[Tensor]:
    """Each layer's input, and last the scores."""
    found = [x]
    for layer in layers[:-1]:
        found.append(layer(found[-1]).relu())
    return [*found, layers[-1](found[-1]).mean((2, 3))]


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return (values if dtype.is_floating_point else values.round()).to(dtype)


class QuantisedConv(nn.Module):
    """Takes and gives multiples of a step. Scales, bias, ReLU and rounding are all in its one kernel."""

    def __init__(self, layer: nn.Conv2d, dtype: torch.dtype, step: Tensor, next_step: Tensor | None) -> None:
        super().__init__()
        weight_steps = layer.weight.abs().amax((1, 2, 3)) / LARGEST[dtype]
        unit = 1 if next_step is None else next_step
        self.weight = nn.Buffer(rounded(layer.weight / weight_steps.view(-1, 1, 1, 1), dtype))
        self.scale, self.shift = nn.Buffer(step * weight_steps / unit), nn.Buffer(layer.bias / unit)
        self.keys = {"stride": layer.stride, "padding": layer.padding, "groups": layer.groups}
        self.keys |= {"out_dtype": torch.bfloat16} if next_step is None else {"out_dtype": dtype, "activation": "relu"}

    def forward(self, x: Tensor) -> Tensor:
        operands = {"scale": self.scale.view(-1, 1, 1), "shift": self.shift.view(-1, 1, 1)}
        return convgen.conv(x, self.weight, epilogue="y * scale + shift", operands=operands, **self.keys)


class Quantised(nn.Module):
    """Each tensor's step is such that its largest value in `calibration` just fits."""

    @torch.no_grad()
    def __init__(self, layers: nn.ModuleList, dtype: torch.dtype, calibration: Tensor) -> None:
        super().__init__()
        steps = [x.abs().max() / LARGEST[dtype] for x in activations(layers, calibration)[:-1]]
        between = zip(layers, pairwise([*steps, None]), strict=True)
        self.layers = nn.Sequential(*(QuantisedConv(layer, dtype, *ends) for layer, ends in between))
        self.dtype, self.step = dtype, nn.Buffer(steps[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(rounded(x / self.step, self.dtype)).mean((2, 3))


def trained(side: int, place: str) -> nn.ModuleList:
    layers = network().to(place)
    optimizer = torch.optim.Adam(layers.parameters(), 5e-3)
    for _ in range(80):
        x, labels = gratings(32, side)
        optimizer.zero_grad()
        F.cross_entropy(activations(layers, x.to(place))[-1], labels.to(place)).backward()
        optimizer.step()
    return layers.requires_grad_(False)


def main(count: int = 256, side: int = 16) -> dict[torch.dtype, float]:
    torch.manual_seed(0)
    place = "cuda" if torch.cuda.is_available() else "cpu"
    layers, calibration = trained(side, place), gratings(128, side)[0].to(place)
    x, labels = (one.to(place) for one in gratings(count, side))
    scores = {torch.bfloat16: activations(copy.deepcopy(layers).bfloat16(), x.bfloat16())[-1].float()}
    scores |= {dtype: Quantised(layers, dtype, calibration)(x).float() for dtype in LARGEST}
    errors = {
        dtype: float(own.dist(scores[torch.bfloat16]) / scores[torch.bfloat16].norm()) for dtype, own in scores.items()
    }
    for dtype, own in scores.items():
        right = (own.argmax(1) == labels).float().mean()
        print(f"{dtype!s:20} {right:6.1%} right, with scores {errors[dtype]:.1%} away from bfloat16's")
    return errors


if __name__ == "__main__":
    main()
