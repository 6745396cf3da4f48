import os
import shutil
from pathlib import Path

import pytest

# The suite runs on every core already, and waiting threads of these libraries would only spin.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")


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
