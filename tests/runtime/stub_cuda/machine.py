"""Puts convgen's `Gpu` and Triton's real NVIDIA driver on the stub. There is no way back, so it is for a child.

Only PyTorch's part is played here. It makes a context current as late as CUDA's runtime may, and no sooner.
"""

import ctypes
import json
import threading
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

from convgen.runtime.gpu import device

cuda = ctypes.CDLL("libcuda.so.1")
launches = []  # as the stub reports them
_thread = threading.local()


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _on_launch(text):
    launches.append(json.loads(text))


def install():
    """CPU tensors count as the first GPU's from now on."""
    ctypes.c_void_p.in_dll(cuda, "stub_on_launch").value = ctypes.cast(_on_launch, ctypes.c_void_p).value
    properties = SimpleNamespace(name="stub", major=9, minor=0, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda _: properties
    torch.cuda.get_device_capability = lambda _: (properties.major, properties.minor)
    torch.cuda.current_device, torch.cuda.set_device, torch.cuda.device = current_device, _set_device, on_device
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.current_stream = lambda: SimpleNamespace(query=_touch, synchronize=_touch)
    torch._C._cuda_getCurrentRawStream = current_stream
    driver.set_active(CudaDriver())
    gpu = device.Gpu(0)
    device.device_for = lambda _: gpu
    return gpu


def loaded_drivers():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line.split(maxsplit=5)[-1] for line in lines if "/libcuda.so" in line}


def current_device():
    index = ctypes.c_int(0)  # which stands where there is no context
    cuda.cuCtxGetDevice(ctypes.byref(index))
    return index.value


def current_stream(index):
    return vars(_thread).get(index, 0)


@contextmanager
def on_device(index):
    before = current_device()
    _set_device(index)
    try:
        yield
    finally:
        _set_device(before)


@contextmanager
def on_new_stream():
    stream, index = ctypes.c_void_p(), current_device()
    _bind(index)
    cuda.cuStreamCreate(ctypes.byref(stream), 0)
    vars(_thread)[index] = stream.value
    try:
        yield
    finally:
        del vars(_thread)[index]


def _set_device(index):
    if index != current_device():  # so on the first GPU, a new thread is still without a context
        _bind(index)


def _touch():
    _bind(current_device())


def _bind(index):
    context = ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), index)
    cuda.cuCtxSetCurrent(context)
