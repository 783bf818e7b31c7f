"""An int8 convolution as ONNX's ConvInteger. PyTorch has no such operator, so this only serves an export."""

from collections.abc import Sequence

import torch
from torch import Tensor

from convgen.codegen.specs.padding import Pair
from convgen.runtime.torch_backend.convs import TorchConvs, pad_zeros


class IntegerConvs(TorchConvs):
    """Both passes give their sums in int32, at any rank. The epilogue has the bias."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        assert bias is None
        x, strides = self._upsampled(x), [axis.stride for axis in self.axes]
        padded = self._pad(x) if self._pads else x
        return self._node(padded, self._prepared(weight), strides, self._native, self.geometry.y)

    def grad_input(self, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """ONNX has no transposed form, so zeros go between the cells, and the window runs backwards over those."""
        assert bias is None
        pads: list[Pair] = []
        for dim, (axis, (before, after)) in enumerate(zip(self.axes, self.geometry.pads, strict=True), start=2):
            if axis.stride > 1:
                between = [0, 0] * (y.ndim - dim - 1) + [0, axis.stride - 1]
                y = torch.nn.functional.pad(y.unsqueeze(dim + 1), between).flatten(dim, dim + 1)
            pads.append((axis.extent - 1 - before, axis.extent - axis.stride - after))
        weight = torch.unflatten(weight, 0, (self.geometry.groups, -1)).transpose(1, 2).flatten(0, 1)
        weight = weight if self._flipped else weight.flip(list(range(2, weight.ndim)))
        return self._node(pad_zeros(y, pads), weight, [1] * len(pads), [0] * len(pads), self.geometry.x)

    def _node(self, x: Tensor, weight: Tensor, strides: list[int], pads: Sequence[int], shape: Sequence[int]) -> Tensor:
        dilations = [axis.dilation for axis in self.axes]
        window = {"strides": strides, "pads": [*pads, *pads], "dilations": dilations}
        return torch.onnx.ops.symbolic(
            "ConvInteger", (x, weight), {"group": self.geometry.groups, **window}, dtype=torch.int32, shape=shape
        )
