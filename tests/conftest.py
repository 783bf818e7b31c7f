"""One suite for both machines: on a GPU the kernels run there, and elsewhere in Triton's interpreter."""

import gc
import os

import pytest
import torch

# Before anything imports Triton, which reads it once. Child processes inherit it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    # For the workers: after each of the interpreter's products, NumPy's idle threads spin on another worker's core.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


def pytest_addoption(parser):
    parser.addoption("--shrink", action="store_true", help="shrink a property's failing case, which can take minutes")
    parser.addoption("--long", action="store_true", help="also run the long sweeps")
    parser.addoption(
        "--cases", type=int, help="this many new cases for the property tests, in the place of a few fixed ones"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all of PyTorch and every test


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def settings(monkeypatch, shared_cache):
    """Generated kernels, the heuristic's choice, exact float32, and never the user's cache."""
    monkeypatch.setenv("CONVGEN_BACKEND", "triton")
    monkeypatch.setenv("CONVGEN_TUNE", "off")
    monkeypatch.setenv("CONVGEN_CACHE_DIR", str(shared_cache))
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.manual_seed(0)


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """An empty cache of this test's own."""
    monkeypatch.setenv("CONVGEN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def scripted(monkeypatch, cache):  # noqa: ARG001 - it tunes, so it needs a cache of its own
    from tests import scripted

    return scripted.install(monkeypatch)


@pytest.fixture
def checked():
    """Kernels run under the memory checker. On a GPU they cannot, and only their values count."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield None
        return
    from tests.memory_checker import checking

    with checking() as checker:
        yield checker


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    monkeypatch.setenv("CONVGEN_BACKEND", request.param)
    return request.param


@pytest.fixture(scope="session")
def compiler():
    from convgen.runtime.gpu.cross_compiler import CrossCompiler

    with CrossCompiler(workers=1) as shared:
        yield shared
