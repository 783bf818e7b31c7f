"""The plans of a batch norm after a sparse convolution, with its residual and ReLU. Each serves every count of rows."""

from dataclasses import dataclass, replace

from convgen.codegen.emit.kernel import Kernel
from convgen.codegen.planning.plan import SCRATCH, Given, Launch, Plan, RowsOf, Work
from convgen.codegen.planning.view import View
from convgen.codegen.schedules.base import Arguments, cdiv, power_of_two
from convgen.codegen.schedules.helpers import tallies

MOST_PARTS = 512  # of the rows, which each add up their own. One launch merges so many
_TILE = 2048


@dataclass(frozen=True)
class Norm:
    channels: int
    dtype: str  # of the features
    affine: str | None  # the type of the gain and the shift, if it has them
    has_skip: bool
    relu: bool

    @property
    def block(self) -> tuple[int, int]:
        """Rows and channels of a program."""
        width = 64 if self.channels % 64 == 0 else min(power_of_two(self.channels), 32)
        return _TILE // max(width, 4), width

    @property
    def reads_result(self) -> bool:
        """In its backward pass."""
        return self.has_skip and self.relu


def forward(norm: Norm, running: str | None) -> Plan:
    """`running` is the type of the running statistics, if it keeps any."""
    written = _views(norm, norm.dtype, "y") | _views(norm, running, "running_mean running_variance", rows=False)
    written["batches_ptr"] = View.dense("batches", (), "int64") if running else None
    skip = _views(norm, norm.dtype if norm.has_skip else None, "skip")
    return Plan("sparse_norm", (_over_rows(norm, Kernel.of("sparse_norm"), skip, written),))


def backward(norm: Norm) -> Plan:
    """It is given how many `parts` the rows have, and the `steps` of each."""
    shares = View.dense(SCRATCH + "shares", (1, MOST_PARTS, 2 * norm.channels), "float32")
    sums, result = View.dense("sums", (2 * norm.channels,), "float32"), norm.dtype if norm.reads_result else None
    read = _views(norm, norm.dtype, "grad") | _views(norm, result, "y")
    kernel = Kernel.of("sparse_norm_grad", "sums", adds_up=True)
    first = _over_rows(norm, kernel, read | {"steps": Given("steps")}, {"shares_ptr": shares})
    (merge,) = tallies.merged(shares, sums)
    written = _views(norm, norm.dtype, "x_grad") | _views(norm, result, "skip_grad")
    last = _over_rows(norm, Kernel.of("sparse_norm_grad", adds_up=False), read | {"sums_ptr": sums}, written)
    merge = replace(merge, arguments={**merge.arguments, "rows": Given("parts")})
    return Plan("sparse_norm_grad", (replace(first, grid=Given("programs")), merge, last))


def parts(norm: Norm, rows: int) -> dict[str, int]:
    """The numbers that `backward` is given."""
    blocks = cdiv(rows, norm.block[0])
    steps = cdiv(blocks, MOST_PARTS)
    count = cdiv(blocks, steps)
    return {"steps": steps, "parts": count, "programs": count * cdiv(norm.channels, norm.block[1])}


def _over_rows(norm: Norm, kernel: Kernel, read: Arguments, written: Arguments) -> Launch:
    block_m, block_c = norm.block
    arguments: Arguments = {
        **_views(norm, norm.dtype, "x"),
        **_views(norm, "float32", "mean variance", rows=False),
        **_views(norm, norm.affine, "gain shift", rows=False),
        "rows": RowsOf("x"),
        "eps": Given("eps", 1e-5),
        "momentum": Given("momentum", 0.1),
        "CHANNELS": norm.channels,
        "RELU": norm.relu,
        "BLOCK_M": block_m,
        "BLOCK_C": block_c,
    }
    writes = tuple(view for view in written.values() if isinstance(view, View))
    grid = RowsOf("x", block_m, cdiv(norm.channels, block_c))
    return Launch(kernel, 1, arguments | read | written, writes, Work(0), grid=grid)


def _views(norm: Norm, dtype: str | None, buffers: str, rows: bool = True) -> Arguments:
    """With no type, they are absent."""
    shape = (1, norm.channels) if rows else (norm.channels,)
    return {f"{name}_ptr": View.dense(name, shape, dtype) if dtype else None for name in buffers.split()}
