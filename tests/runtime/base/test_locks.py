"""A child that is forked while another thread is inside convgen can call convgen."""

import os
import re
import signal
import threading

import pytest
import torch

import convgen
from convgen.codegen.emit import kernel
from convgen.runtime import entry
from convgen.runtime.base import cache_folder, locks, settings
from convgen.runtime.gpu import kernels, launcher
from tests.support import DEVICE, ROOT, assert_close, python

pytestmark = [
    pytest.mark.skipif(DEVICE.type != "cpu", reason="a forked child cannot use its parent's GPU"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork", "ignore:a full disk"),
]


def convolve():
    x, weight = torch.randn(1, 2, 9), torch.randn(3, 2, 3)
    assert_close(convgen.conv(x, weight), torch.conv1d(x.double(), weight.double()))
    cache_folder.warn_once("a full disk")
    assert kernel.Kernel.of("reduce").key  # a cached property, which has a lock before Python 3.12


def status_of_child(work):
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)  # a child that hangs must not hang the suite
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


class Stopped:
    """A thread that runs `work`, and stops at its first call of `owner.name` until `go` is set."""

    def __init__(self, monkeypatch, work, owner, name):
        self.go, arrived, real = threading.Event(), threading.Event(), getattr(owner, name)

        def stop(*arguments, **keys):
            if not arrived.is_set():
                arrived.set()
                self.go.wait()
            return real(*arguments, **keys)

        monkeypatch.setattr(owner, name, stop)
        self.thread = threading.Thread(target=work, daemon=True)
        self.thread.start()
        assert arrived.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.go.set()
        self.thread.join()


def in_a_kernel():
    from triton.runtime.interpreter import interpreter_builder

    return convolve, type(interpreter_builder), "set_grid_idx"


PLACES = {
    "in a kernel": in_a_kernel,
    "loading a kernel": lambda: (convolve, kernels, "_find"),
    "in a cached property": lambda: (lambda: kernel.Kernel.of("reduce").key, kernel, "_generator_digest"),
    "warning": lambda: (lambda: cache_folder.warn_once("a full disk"), settings, "cache_dir"),
}


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("place", PLACES)
def test_a_child_runs_although_a_thread_never_let_go(monkeypatch, place):
    monkeypatch.setattr(locks, "PATIENCE", 0.0)
    entry.forget()
    with Stopped(monkeypatch, *PLACES[place]()):
        assert status_of_child(convolve) == 0
    convolve()


def test_a_fork_waits_until_the_interpreter_has_undone_its_patches(monkeypatch):
    import triton.language as tl

    def check():
        assert tl.load is load
        convolve()

    load = tl.load
    with Stopped(monkeypatch, *in_a_kernel()) as stopped:
        assert tl.load is not load
        wait_for = locks._changed.wait_for
        monkeypatch.setattr(locks._changed, "wait_for", lambda *given: stopped.go.set() or wait_for(*given))
        assert status_of_child(check) == 0


def test_a_thread_may_fork_while_it_holds_a_lock():
    with launcher._first_launch:
        assert status_of_child(lambda: launcher._first_launch.__exit__() or convolve()) == 0


def test_a_fork_waits_for_a_first_import():
    code = """
import os, signal, sys, threading, torch, convgen
from convgen.runtime.base import locks

class Slow:
    def find_spec(self, name, *_):
        if name == "triton.tools.tensor_descriptor" and threading.current_thread() is thread:
            arrived.set()
            go.wait()

def call():
    convgen.conv(torch.ones(1, 1, 4), torch.ones(1, 1, 2))

arrived, go, thread = threading.Event(), threading.Event(), threading.Thread(target=call)
sys.meta_path.insert(0, Slow())
os.register_at_fork(before=go.set)
locks.PATIENCE = 600
thread.start()
assert arrived.wait(120)
if not os.fork():
    signal.alarm(60)
    call()
    os._exit(0)
sys.exit(os.wait()[1] != 0)
"""
    assert (done := python("-c", code)).returncode == 0, done.stderr


def test_the_runtime_makes_no_lock_of_another_kind():
    paths = [path for path in (ROOT / "runtime").rglob("*.py") if path.name != "locks.py"]
    plain = {path.name for path in paths if re.search(r"threading\.(R?Lock|Condition|Semaphore)", path.read_text())}
    assert plain == {"cross_compiler.py"}  # each process has a compiler of its own
