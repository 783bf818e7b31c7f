"""ResNet's two blocks. The names of their parts are keys of MinkowskiEngine's checkpoints."""

from typing import Any

from torch import nn

from convgen.compat.minkowski.convolutions import MinkowskiConvolution
from convgen.compat.minkowski.sitewise import NONLINEARITIES, MinkowskiBatchNorm
from convgen.compat.minkowski.tensor import SparseTensor
from convgen.runtime.sparse.norm import are_plain

_RELU = NONLINEARITIES["MinkowskiReLU"]
_Arguments = tuple[int, int, int, Any, Any]  # of a convolution: channels in and out, kernel size, stride, dilation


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
        layers = self._layers(inplanes, planes, stride, dilation)
        for number, arguments in enumerate(layers, start=1):
            self.add_module(f"conv{number}", conv := MinkowskiConvolution(*arguments, dimension=dimension))
            self.add_module(f"norm{number}", MinkowskiBatchNorm(conv.out_channels, momentum=bn_momentum))
        self.relu, self.downsample, self._depth = _RELU(inplace=True), downsample, len(layers)

    def _layers(self, inplanes: int, planes: int, stride: Any, dilation: Any) -> list[_Arguments]:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        return self._through(x, None)

    def _through(self, x: Any, gate: nn.Module | None) -> Any:
        """A `gate` comes between the last norm and the sum."""
        out, stages = x, [(getattr(self, f"conv{n}"), getattr(self, f"norm{n}")) for n in range(1, self._depth + 1)]
        for conv, norm in stages[:-1]:
            out = conv.with_norm(out, norm.bn, None) if self._fuses(conv, norm, out) else self.relu(norm(conv(out)))
        conv, norm = stages[-1]
        if gate is None and self._fuses(conv, norm, out):
            return conv.with_norm(out, norm.bn, self._shortcut(x))
        out = norm(conv(out))
        return self.relu((out if gate is None else gate(out)) + self._shortcut(x))

    def _shortcut(self, x: Any) -> Any:
        return x if self.downsample is None else self.downsample(x)

    def _fuses(self, conv: Any, norm: Any, x: Any) -> bool:
        """Programs replace a block's parts, and hang hooks on them."""
        if not are_plain((conv, (MinkowskiConvolution,)), (norm, (MinkowskiBatchNorm,)), (self.relu, (_RELU,))):
            return False
        inner = ((norm.bn, (nn.BatchNorm1d,)), (self.relu.module, (nn.ReLU,)))
        return not conv.use_mm and isinstance(x, SparseTensor) and are_plain(*inner)


class BasicBlock(_Block):
    expansion = 1

    def _layers(self, inplanes: int, planes: int, stride: Any, dilation: Any) -> list[_Arguments]:
        return [(inplanes, planes, 3, stride, dilation), (planes, planes, 3, 1, dilation)]


class Bottleneck(_Block):
    expansion = 4

    def _layers(self, inplanes: int, planes: int, stride: Any, dilation: Any) -> list[_Arguments]:
        widest = planes * self.expansion
        return [(inplanes, planes, 1, 1, 1), (planes, planes, 3, stride, dilation), (planes, widest, 1, 1, 1)]
