"""A device whose times are scripted. Kernels still run on the real one, or in the interpreter."""

import json
from concurrent.futures import Future
from types import SimpleNamespace

import torch

import convgen
from convgen.runtime import entry
from convgen.runtime.gpu import device, launcher
from convgen.runtime.tuning import budget, progress, tuner
from tests.support import DEVICE

ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"


class Scripted(device.Device):
    tunes_by_default = True

    def __init__(self, target):
        self.target, self.model = target, "scripted"
        self.timed, self.fastest, self.torch_seconds, self.captures = [], 1, 9.0, False
        self.winners = []  # the times of the next winners against PyTorch
        self.now, self.timing_takes = 0.0, 0.0
        self.binaries = {}  # by candidate: why it does not compile, or ... if it is still compiling
        self.compiling, self.at_exit, self.is_ruined = [], [], False

    def finish_compiling(self):
        self.binaries = {}
        while self.compiling:
            self.compiling.pop().set_result(None)

    def synchronize(self):
        if self.is_ruined:
            raise RuntimeError(ILLEGAL_ACCESS)

    def capturing(self):
        return self.captures

    def clock(self):
        return self.now

    def compile(self, plans):
        futures = [Future() for _ in plans]
        for index, future in enumerate(futures):
            if (answer := self.binaries.get(index)) is ...:
                self.compiling.append(future)
            elif isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)
        return futures

    def seconds(self, run, with_host):
        if with_host:  # PyTorch's pass is a partial, and the winner's a closure
            return self.torch_seconds if hasattr(run, "func") else self.winners.pop(0) if self.winners else 1.0
        self.now += self.timing_takes
        self.timed.append(dict(run.func.plan.config))
        return 1.0 if len(self.timed) - 1 == self.fastest else 2.0


def install(monkeypatch, target=None):
    stand_in = Scripted(target or device.device_for(DEVICE).target)
    monkeypatch.setattr(device, "device_for", lambda _: stand_in)
    monkeypatch.setattr(device, "kernels_can_race", lambda _: True)
    monkeypatch.setattr(progress, "atexit", SimpleNamespace(register=stand_in.at_exit.append))
    monkeypatch.delenv("CONVGEN_TUNE", raising=False)
    forget()
    return stand_in


def forget():
    """As a new process would."""
    entry.forget()
    budget._budget.cache_clear()
    tuner._verdicts.clear()


def call(fresh=False, length=70, out=20, prepare=lambda x: x):
    """A small convolution, checked against PyTorch's. Returns its record."""
    if fresh:
        forget()
    generator = torch.Generator(DEVICE).manual_seed(0)
    x, weight = (torch.randn(shape, generator=generator, device=DEVICE) for shape in ((1, 5, length), (out, 5, 3)))
    x = prepare(x)
    with convgen.trace() as calls:
        result = convgen.conv(x, weight.to(x.dtype))
    torch.testing.assert_close(result, torch.nn.functional.conv1d(x, weight.to(x.dtype)), rtol=1e-4, atol=1e-4)
    return calls[0]


def sabotage(monkeypatch, fault, count=1):
    """The next `count` plans to launch get the fault."""
    real, victims = launcher.Launcher.__call__, []

    def faulty(self, tensors):
        if self.plan not in victims and len(victims) < count:
            victims.append(self.plan)
        return fault(tensors) if self.plan in victims else real(self, tensors)

    monkeypatch.setattr(launcher.Launcher, "__call__", faulty)
    return victims


def candidates(cache):
    """Those of the cache's one entry, as they are stored."""
    (path,) = cache.glob("tuning/*.json")
    return json.loads(path.read_text())["candidates"]
