"""ResNet's two blocks. The names of their parts are keys of MinkowskiEngine's checkpoints."""

from functools import partial
from typing import Any

from torch import nn

from convgen.compat.minkowski.convolutions import MinkowskiConvolution
from convgen.compat.minkowski.sitewise import NONLINEARITIES, MinkowskiBatchNorm


class _Block(nn.Module):
    expansion: int

    def __init__(
        self,
        inplanes: int,
        planes: int,
        stride: Any = 1,
        dilation: Any = 1,
        downsample: nn.Module | None = None,
        bn_momentum: float = 0.1,
        dimension: int = -1,
    ) -> None:
        super().__init__()
        layers = self._layers(inplanes, planes, {"kernel_size": 3, "dilation": dilation}, stride)
        for number, layer in enumerate(layers, start=1):
            self.add_module(f"conv{number}", conv := layer(dimension=dimension))
            self.add_module(f"norm{number}", MinkowskiBatchNorm(conv.out_channels, momentum=bn_momentum))
        self.relu, self.downsample, self._depth = NONLINEARITIES["MinkowskiReLU"](inplace=True), downsample, len(layers)

    def _layers(self, inplanes: int, planes: int, window: dict[str, Any], stride: Any) -> list[Any]:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        out = x
        for number in range(1, self._depth + 1):
            out = getattr(self, f"norm{number}")(getattr(self, f"conv{number}")(self.relu(out) if number > 1 else out))
        return self.relu(out + (x if self.downsample is None else self.downsample(x)))


class BasicBlock(_Block):
    expansion = 1

    def _layers(self, inplanes: int, planes: int, window: dict[str, Any], stride: Any) -> list[Any]:
        return [
            partial(MinkowskiConvolution, inplanes, planes, stride=stride, **window),
            partial(MinkowskiConvolution, planes, planes, **window),
        ]


class Bottleneck(_Block):
    expansion = 4

    def _layers(self, inplanes: int, planes: int, window: dict[str, Any], stride: Any) -> list[Any]:
        return [
            partial(MinkowskiConvolution, inplanes, planes, kernel_size=1),
            partial(MinkowskiConvolution, planes, planes, stride=stride, **window),
            partial(MinkowskiConvolution, planes, planes * self.expansion, kernel_size=1),
        ]
