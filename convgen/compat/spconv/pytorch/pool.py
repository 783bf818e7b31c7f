"""spconv's pools."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from convgen import sparse
from convgen.codegen.errors import SpecError, blame
from convgen.compat.spconv.core import ConvAlgo
from convgen.compat.spconv.pytorch.core import SparseConvTensor
from convgen.compat.spconv.pytorch.modules import SparseModule
from convgen.compat.spconv.pytorch.placement import Rows
from convgen.compat.spconv.pytorch.windowed import Windowed, native
from convgen.runtime.base.tensors import widened
from convgen.runtime.base.untraced import untraced
from convgen.runtime.sparse.table import Table
from convgen.runtime.sparse.tensor import SparseTensor
from convgen.sparse.functions import op_for
from convgen.sparse.global_pools import reduce_rows


class _Pool(Windowed):
    def __init__(
        self,
        ndim: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        with blame(type(self).__name__):
            self._set_window(ndim, kernel_size, kernel_size if stride is None else stride, padding, dilation)
            self._set_key(indice_key, algo, record_voxel_count and not subm)
            if subm and not all(size % 2 for size in self.kernel_size):
                raise SpecError(f"kernel_size = {self.kernel_size} has no centre. Use odd sizes, or subm = False.")
        self.subm = subm

    @untraced
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        with blame(type(self).__name__):
            self._check_input(input)
            self._check_key_is_new(input)
            rows = input.checked_rows()
            made, features = self._pooled(input, rows)
        return self._result(input, rows, made, rows.spread(features) if self.subm else features)

    def _pooled(self, input: SparseConvTensor, rows: Rows) -> tuple[SparseTensor, Tensor]:
        """A tensor on the result's sites, and the result's features."""
        raise NotImplementedError

    def _keys(self) -> dict[str, Any]:
        own = {"stride": 1, "padding": "same", "sites": "input"} if self.subm else {"sites": "window"}
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation} | own


class SparseMaxPool(_Pool):
    """As in spconv, its result is never below 0, NaN is skipped, and every tied site gets the whole gradient."""

    def _pooled(self, input: SparseConvTensor, rows: Rows) -> tuple[SparseTensor, Tensor]:
        op, peaks = op_for("max_pool", dims=self.ndim, kernel_size=self.kernel_size, **self._keys()), input.features
        peaks = peaks.detach().where(peaks > 0, 0)
        x = native(
            input, rows, peaks if rows.inverse is None else reduce_rows("max", peaks, rows.inverse, len(rows.sites))
        )
        made, table = op(x, {}), op.prepare(x, None, None)[3]
        return made, _Tied.apply(input.features, made.features, table, rows.inverse)


class _Tied(torch.autograd.Function):
    """Gives the peaks, and sends each one's gradient to every row in its window that equals it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, peaks: Tensor, table: Table, inverse: Tensor | None) -> Tensor:
        ctx.table, ctx.inverse = table, inverse
        ctx.save_for_backward(x, peaks)
        return peaks.clone()  # a ReLU in place often follows

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, peaks = ctx.saved_tensors
        total, windows = torch.zeros_like(widened(x)), ctx.table.windows()
        for own in (windows if ctx.inverse is None else windows[:, ctx.inverse]) if len(peaks) else ():
            total = total + grad[own].where((peaks[own] == x) & (own >= 0)[:, None], 0)
        return total.to(x.dtype), None, None, None


class SparseAvgPool(_Pool):
    """It divides by the number of rows in the window."""

    def _pooled(self, input: SparseConvTensor, rows: Rows) -> tuple[SparseTensor, Tensor]:
        if rows.inverse is None:
            made = sparse.avg_pool(native(input, rows, input.features), self.kernel_size, **self._keys())
            return made, made.features
        counted = torch.nn.functional.pad(widened(input.features), (0, 1), value=1)
        sums = native(input, rows, reduce_rows("sum", counted, rows.inverse, len(rows.sites)))
        made = sparse.sum_pool(sums, self.kernel_size, **self._keys())
        return made, (made.features[:, :-1] / made.features[:, -1:]).to(input.features.dtype)


class _OfRank(_Pool):
    dims: ClassVar[int]

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = (self.dims, kernel_size, stride, padding, dilation)
        super().__init__(*window, indice_key, False, algo, record_voxel_count, name)


class _GlobalPool(SparseModule):
    """Gives (batch, channels), with zeros for a sample that has no site."""

    kind: ClassVar[str]

    def forward(self, input: SparseConvTensor) -> Tensor:
        with blame(type(self).__name__):
            if not isinstance(input, SparseConvTensor):
                raise SpecError(f"the input is a {type(input).__name__}. Pass a SparseConvTensor.")
            input.checked_rows()
        samples = input.indices[:, 0].long()
        is_empty = samples.new_ones(input.batch_size, dtype=torch.bool).index_fill_(0, samples, False)
        return reduce_rows(self.kind, input.features, samples, input.batch_size).masked_fill(is_empty[:, None], 0)


class SparseGlobalMaxPool(_GlobalPool):
    kind = "max"


class SparseGlobalAvgPool(_GlobalPool):
    kind = "avg"


class SparseMaxPool1d(_OfRank, SparseMaxPool):
    dims = 1


class SparseMaxPool2d(_OfRank, SparseMaxPool):
    dims = 2


class SparseMaxPool3d(_OfRank, SparseMaxPool):
    dims = 3


class SparseMaxPool4d(_OfRank, SparseMaxPool):
    dims = 4


class SparseAvgPool1d(_OfRank, SparseAvgPool):
    dims = 1


class SparseAvgPool2d(_OfRank, SparseAvgPool):
    dims = 2


class SparseAvgPool3d(_OfRank, SparseAvgPool):
    dims = 3
