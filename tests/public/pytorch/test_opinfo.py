"""Runs opinfo.py in a process of its own, since importing PyTorch's samples freezes PyTorch's global settings."""

import re
from pathlib import Path

import pytest

from tests.support import python


@pytest.mark.parametrize("marks", ["not long", pytest.param("long", marks=pytest.mark.long)])
def test_pytorchs_own_samples_and_error_inputs(marks):
    pytest.importorskip("expecttest", reason="PyTorch's samples need it, and `make gpu` installs nothing")
    done = python("-m", "pytest", "-q", "--long", "-m", marks, Path(__file__).with_name("opinfo.py"))
    assert done.returncode == 0 and int(re.search(r"(\d+) passed", done.stdout)[1]) >= 21, done.stdout
