"""The benchmark's instruments on a GPU: a clock, a memory gauge and the device's own ceilings. Tests replace it."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from convgen.codegen.errors import SpecError
from convgen.runtime.gpu import device, triton_internals

Runs = Sequence[Callable[[], object]]
_HEAD_START_BYTES = 2**29
_ROUND_SECONDS = 0.2
_LEAST_FILLS, _MOST_FILLS = 16, 512  # the driver's queue holds about a thousand launches


class Stopwatch:
    def __init__(self) -> None:
        if not torch.cuda.is_available() or triton_internals.interpreting():
            raise SpecError(
                "bench needs a GPU, and TRITON_INTERPRET unset, so nothing was timed. Without one, `convgen explain` "
                "ranks the layers by modelled time, and says which are likely to gain."
            )
        self.place = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.place)
        self.model: str = properties.name
        self.cache_bytes: int = properties.L2_cache_size
        self._filler = torch.empty(_HEAD_START_BYTES, dtype=torch.uint8, device=self.place)
        self._ceilings: dict[str, float] = {}

    def seconds(self, prepare: Callable[[], Runs], rounds: int = 5) -> float:
        """The device's time per run, as the median of `rounds`. Each round has its runs from `prepare`, untimed."""
        times: list[float] = []
        fills = _LEAST_FILLS
        while len(times) < rounds:
            seconds, caught_up = device.time_on_stream(prepare(), self._filler, fills)
            if caught_up and fills < _MOST_FILLS:
                fills *= 2
            else:
                times.append(seconds)
        return statistics.median(times)

    def step_seconds(self, step: Callable[[], object], rounds: int = 5) -> float:
        """The time per step as a program sees it, with any wait for the host."""
        count = max(1, min(20, int(_ROUND_SECONDS / device.time_on_stream([step])[0])))
        return statistics.median(device.time_on_stream([step] * count)[0] for _ in range(rounds))

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """What `run` allocates at most, results included."""
        torch.cuda.reset_peak_memory_stats(self.place)
        before = torch.cuda.memory_allocated(self.place)
        run()
        return torch.cuda.max_memory_allocated(self.place) - before

    def ceilings(self) -> dict[str, float]:
        """Bytes per second of a copy, and FLOP per second of a large matrix product in each kind of arithmetic."""
        self._ceilings = self._ceilings or self._measured_ceilings()
        return self._ceilings

    def _measured_ceilings(self) -> dict[str, float]:
        copy = torch.empty_like(self._filler)
        rates = {"bandwidth": 2 * _HEAD_START_BYTES / self.seconds(lambda: [partial(copy.copy_, self._filler)] * 4)}
        matmul = torch.backends.cuda.matmul
        setting = matmul.fp32_precision
        kinds = {"tensor": torch.float16, "tf32": torch.float32, "float32": torch.float32, "float64": torch.float64}
        try:
            for unit, dtype in kinds.items():
                matmul.fp32_precision = "tf32" if unit == "tf32" else "ieee"
                size = 8192 if unit in ("tensor", "tf32") else 4096
                matrix = torch.randn(size, size, dtype=dtype, device=self.place)
                runs = [partial(torch.mm, matrix, matrix.T)] * 2
                runs[0]()
                rates[unit] = 2 * size**3 / self.seconds(runs.copy, rounds=3)
        finally:
            matmul.fp32_precision = setting
        return rates | {"8-bit": 2 * rates["tensor"]}  # by the data sheets: not every GPU can multiply those
