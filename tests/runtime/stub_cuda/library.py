"""Builds the stub of libcuda."""

import os
import subprocess
from pathlib import Path

import triton


def build(folder):
    """Returns the variables that put it ahead of a real driver, for both the loader and the linker."""
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    source, compiler = Path(__file__).with_name("libcuda.c"), os.environ.get("CC", "cc")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers}"]
    subprocess.run([compiler, *flags, source, "-o", folder / "libcuda.so.1"], check=True)
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
    }
