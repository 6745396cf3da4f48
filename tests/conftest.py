import gc
import os
import shutil
from pathlib import Path

import pytest

# The suite runs on every core already, and waiting threads of these libraries would only spin.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")

# These are about the compiled code itself, or run enough of it to repay an optimizing compiler.
OPTIMIZED = (
    "tests/compiler/test_accuracy.py",
    "tests/kernels/test_against_oracle.py",
    "tests/messages/test_examples.py::test_gcn",
    "tests/messages/test_reducers.py::test_values_and_gradients",
    "tests/messages/test_reducers.py::test_gradcheck",
    "tests/robustness/",
    "tests/tensors/test_operations.py::test_across_axes",
    "tests/tensors/test_operations.py::test_elementwise",
    "tests/tensors/test_operations.py::test_nan_and_infinity",
)
_unoptimized_kernels = {}


@pytest.fixture(autouse=True)
def _quick_compiles(request, monkeypatch):
    """gcc builds a kernel in half the time unoptimized. Shipped C and subprocesses are as usual."""
    if request.node.nodeid.startswith(OPTIMIZED) or "TIGA_CFLAGS" in os.environ:
        return
    from tiga.kernels.c import runner, sending

    load, pragma = runner.load_library, '#pragma GCC optimize ("O0")\n'
    for module in (runner, sending):
        monkeypatch.setattr(module, "load_library", lambda source: load(pragma + source))
    monkeypatch.setattr(runner, "_compiled", _unoptimized_kernels)


@pytest.fixture(autouse=True)
def _usual_tuning():
    """Undoes `tests.paging.support.tune`."""
    from tiga.paging.planning.tuning import Tuning, tuning

    yield
    tuning.set(Tuning())


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of Torch


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def need_program():
    """`need_program("ffmpeg")` gives its path. Without it the test skips, or fails in CI."""

    def need(name):
        if path := shutil.which(name):
            return path
        give_up = pytest.fail if os.environ.get("TIGA_REQUIRE_PROGRAMS") else pytest.skip
        give_up(f"{name} is not installed")

    return need


@pytest.fixture(params=["native", "python"])
def backend(request, monkeypatch):
    """Runs a test on the C kernels and on the NumPy oracle."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", request.param)
    return request.param
