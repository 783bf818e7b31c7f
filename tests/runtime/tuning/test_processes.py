"""The cache between real processes: together, one after another, and after a crash."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from convgen.codegen import bucket
from convgen.codegen.specs.spec import Spec
from convgen.codegen.step import Step
from tests.support import DEVICE, ROOT, python

pytestmark = pytest.mark.usefixtures("cache")

PROGRAM = f"""
import torch, convgen
torch.backends.cudnn.conv.fp32_precision = "ieee"
for length in LENGTHS:
    x, weight = (torch.randn(shape, device={DEVICE.type!r}) for shape in ((1, 4, length), (6, 4, 3)))
    with convgen.trace() as calls:
        result = convgen.conv(x, weight)
    torch.testing.assert_close(result, torch.nn.functional.conv1d(x, weight))
    print(calls[0].choice)
"""
DIE_MID_WRITE = """
import os, pathlib, signal
whole = pathlib.Path.write_bytes
def half(path, content):
    if path.parent.name != "tuning":
        return whole(path, content)
    whole(path, content[: len(content) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = half
"""


def choices(lengths=(9,), **variables):
    done = python("-c", f"LENGTHS = {lengths}\n{PROGRAM}", CONVGEN_TUNE="wait", **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_forty_lengths_settle_at_once_and_the_next_process_tunes_nothing():
    assert 1 <= choices(range(3, 43)).count("tuned") <= 4
    assert choices(range(3, 43, 3)) == ["cache"] * 14


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    "keys",
    [
        {"op": "conv", "kernel_size": 3, "out_channels": 8, "padding": "same", "stride": 2, "dtype": "float16"},
        {"op": "conv_transpose", "kernel_size": 4, "out_channels": 8, "stride": 2},
        {"op": "max_pool", "kernel_size": 2, "ceil_mode": True},
    ],
)
def test_no_forty_lengths_in_a_row_span_more_than_four_buckets(keys, layout):
    spec = Spec(dims=1, layout=layout, **keys)
    for name in spec.passes:
        buckets = [repr(bucket.bucket(Step(spec, (2, 8, length)).problem(name))) for length in range(2, 300)]
        assert max(len(set(buckets[start : start + 40])) for start in range(len(buckets))) <= 4


def test_eight_at_once_on_an_empty_cache_are_all_right_and_one_tunes():
    with ThreadPoolExecutor(8) as threads:
        assert sorted(found for (found,) in threads.map(lambda _: choices(), range(8))) == ["cache"] * 7 + ["tuned"]


def test_after_a_process_was_killed_mid_write_or_every_file_was_cut(cache):
    killed = python("-c", f"LENGTHS = [9]\n{DIE_MID_WRITE}{PROGRAM}", CONVGEN_TUNE="wait")
    assert killed.returncode == -signal.SIGKILL and list(cache.glob("tuning/.*.tmp"))
    assert choices() == ["tuned"]  # though the dead process held the lock
    for path in filter(lambda path: path.is_file(), cache.rglob("*")):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert choices() + choices() == ["tuned", "cache"]


def test_a_process_that_hangs_with_the_lock_is_not_waited_for(cache):
    choices()
    (path,) = cache.glob("tuning/*.json")
    path.unlink()
    lock = str(cache / "locks" / f"{path.stem}.lock")
    hold = f"import filelock\nwith filelock.FileLock({lock!r}): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT
    ) as holder:
        holder.stdout.readline()
        assert choices(CONVGEN_TUNE_BUDGET=2) == ["tuned"] and holder.poll() is None
        holder.kill()
