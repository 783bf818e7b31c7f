"""Locks that a forked child can take.

A child has only the thread that forked. Whatever another thread held stays held there, and what it was changing stays
half changed. So a fork waits for other threads to finish such work, and the child gets free locks in any case.
"""

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

PATIENCE = 10.0  # seconds. The work may be a long race, or may itself be waiting for the thread that forks

_changed = threading.Condition()
_working: Counter[int] = Counter()  # by thread, how many blocks it is inside
_forking: set[int] = set()
_locks: "weakref.WeakSet[Lock]" = weakref.WeakSet()


class Lock:
    """For every lock in convgen. A thread may take it again while it holds it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        _start()
        try:
            self._lock.acquire()
        except BaseException:
            _finish()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        _finish()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """For work that takes other people's locks, as a first import does. Threads do not wait for each other here."""
    _start()
    try:
        yield
    finally:
        _finish()


def _start() -> None:
    thread = threading.get_ident()
    with _changed:
        # Busy threads would otherwise take turns at keeping a fork waiting.
        while _forking and thread not in _forking and thread not in _working:
            _changed.wait()
        _working[thread] += 1


def _finish() -> None:
    thread = threading.get_ident()
    with _changed:
        _working[thread] -= 1
        if not _working[thread]:
            del _working[thread]
            _changed.notify_all()


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: _working.keys() <= _forking, PATIENCE)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    for thread in _working.keys() - {threading.get_ident()}:
        del _working[thread]
    for lock in _locks:
        lock._lock = _usable(lock._lock)
    if sys.version_info < (3, 12):  # until then, each cached property has one lock for all instances
        for one in _cached_properties():
            vars(one)["lock"] = _usable(vars(one)["lock"])


def _usable(lock: "threading.RLock") -> "threading.RLock":
    """One that the forking thread holds stays, since that thread will release it."""
    if not lock.acquire(blocking=False):
        return threading.RLock()
    lock.release()
    return lock


def _cached_properties() -> Iterator[object]:
    for name, module in list(sys.modules.items()):
        if name.startswith("convgen.") and module:
            kinds = (kind for kind in vars(module).values() if isinstance(kind, type) and kind.__module__ == name)
            yield from (one for kind in kinds for one in vars(kind).values() if isinstance(one, cached_property))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
