"""Extends `machine` to all that a command asks of a GPU: tensors on it, events, counts of memory, and values."""

import sys
import time
from functools import partial
from unittest import mock

import torch

from tests.runtime.stub_cuda import placement
from tests.runtime.stub_cuda.arithmetic import Interpreter

NAME = "a stand-in, not a GPU"  # reports and tuning entries carry it, so none of them can count for a real one
_ANSWERS = {
    "get_device_name": NAME,
    "mem_get_info": (2**36, 2**36),
    "reset_peak_memory_stats": None,
    "memory_allocated": 0,
    "max_memory_allocated": 0,
}


class _Event:
    """On the host's clock. Like CUDA's, it gives a time only between two timing events that have been reached."""

    is_timing = False  # from one record to the next

    def __init__(self, enable_timing=False):
        self._has_a_clock, self._time, self._is_reached = enable_timing, None, False

    def record(self):
        _Event.is_timing, self._time = not _Event.is_timing, time.perf_counter()

    def query(self):
        return self._is_reached

    def synchronize(self):
        self._is_reached = True

    def elapsed_time(self, end):
        assert self._has_a_clock and end._has_a_clock and end._is_reached
        return 1e3 * (end._time - self._time)


def install(computes):
    """Unless it `computes`, a launch changes no memory. One that is being timed never does: nobody reads it."""
    interpreter = Interpreter() if computes else None
    from triton.backends.nvidia.driver import CudaLauncher
    from triton.runtime import driver

    from convgen.runtime.gpu import device
    from tests.runtime.stub_cuda import machine

    class Launcher(CudaLauncher):
        def __init__(self, source, metadata):
            super().__init__(source, metadata)
            self._function = source.fn.fn

        def __call__(self, *arguments):
            grid, own = arguments[:3], arguments[9:]
            for tensor in (getattr(one, "base", one) for one in own):
                if isinstance(tensor, torch.Tensor) and tensor.is_cpu and placement.is_the_hosts(tensor):
                    raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            super().__call__(*arguments)
            machine.launches.clear()
            if interpreter and not _Event.is_timing:
                interpreter.run(self._function, grid, own)

    device_for = device.device_for
    machine.install()
    driver.active.launcher_cls = Launcher
    vars(torch.cuda.get_device_properties(0)).update(name=NAME, L2_cache_size=50 * 2**20)
    for name, answer in _ANSWERS.items():  # each keeps its real signature
        setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name), return_value=answer))
    torch.cuda.Event, torch.cuda.is_available = _Event, _is_available
    # Compiled code sees its tensors as the CPU's.
    device.device_for = partial(_on_gpu, device_for)
    device.kernels_can_race = partial(_on_gpu, device.kernels_can_race)
    placement.install()


def without_values(function):
    """For one that times launches by another clock."""
    return mock.patch.object(_Event, "is_timing", True)(function)


def _on_gpu(function, place):
    return function(placement.GPU if place.type == "cpu" else place)


def _is_available():
    """PyTorch's own code would go on to start CUDA's runtime."""
    return sys._getframe(1).f_globals["__name__"].partition(".")[0] != "torch"
