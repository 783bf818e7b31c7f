"""Sparse convolution on one CPU thread, beside spconv's CPU wheel if it is installed: `make sparse`."""

import importlib.util
import math
import statistics
import time
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

import convgen

CHANNELS = 32
COUNTS = (100_000, 1_000_000)
ROUNDS = 9


def shell(count: int) -> tuple[torch.Tensor, int]:
    """About `count` voxels on a sphere, shuffled, and the side of their grid."""
    radius = math.sqrt(count / (4 * math.pi))
    side = 2 * math.ceil(radius) + 3
    squares = (torch.arange(side) - side // 2) ** 2
    plane = squares[:, None] + squares
    slices = [(((plane + square).sqrt() - radius).abs() < 0.5).nonzero() for square in squares]
    coords = torch.cat([torch.nn.functional.pad(cells, (1, 0), value=index) for index, cells in enumerate(slices)])
    shuffled = coords[torch.randperm(len(coords), generator=torch.Generator().manual_seed(0))]
    return torch.nn.functional.pad(shuffled, (1, 0)).int(), side


def contenders(count: int, with_spconv: bool = True) -> tuple[int, dict[str, Callable[[], torch.Tensor]]]:
    """Each starts from coordinates, and so builds its table."""
    coords, side = shell(count)
    features, weight = torch.randn(len(coords), CHANNELS), torch.randn(CHANNELS, CHANNELS, 3, 3, 3) / 16

    def ours() -> torch.Tensor:
        x = convgen.sparse.SparseTensor(features, coords.clone(), (side,) * 3, 1)
        return convgen.sparse.conv(x, weight, padding="same", sites="input").features

    if not with_spconv or importlib.util.find_spec("spconv") is None:
        return len(coords), {"convgen": ours}
    import spconv.pytorch as spconv

    layer = spconv.SubMConv3d(CHANNELS, CHANNELS, 3, bias=False)
    layer.weight.data.copy_(weight.movedim(1, -1))

    def theirs() -> torch.Tensor:
        return layer(spconv.SparseConvTensor(features, coords, [side] * 3, 1)).features

    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-4)
    return len(coords), {"convgen": ours, "spconv": theirs}


def seconds(runs: dict[str, Callable[[], torch.Tensor]]) -> dict[str, float]:
    """Medians of the process's CPU time. The runs take turns, so that they share the machine's moods."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(ROUNDS):
        for name, run in runs.items():
            start = time.process_time()
            run()
            times[name].append(time.process_time() - start)
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def peak_bytes(run: Callable[[], torch.Tensor]) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run()
    held = peak = 0
    for event in sorted(profiled.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    return peak


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    rows, small = contenders(COUNTS[0])
    times = seconds(small)  # before the large case, whose traces in the allocator slow spconv down
    more_rows, large = contenders(COUNTS[1], with_spconv=False)
    scaling = seconds({"small": small["convgen"], "large": large["convgen"]})
    peak, large_peak = peak_bytes(small["convgen"]), peak_bytes(large["convgen"])
    print(f"{rows} sites, table and layer: {times['convgen'] * 1e3:.0f} ms, {peak / 2**20:.0f} MiB")
    if "spconv" in times:
        print(
            f"spconv takes {times['spconv'] * 1e3:.0f} ms, and convgen {times['convgen'] / times['spconv']:.2f} of that"
        )
    print(
        f"{more_rows / rows:.1f} times the sites cost {scaling['large'] / scaling['small']:.1f} times the time "
        f"and {large_peak / peak:.1f} times the memory"
    )


if __name__ == "__main__":
    main()
