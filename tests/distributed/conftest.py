import pytest


@pytest.fixture
def oracle(monkeypatch):
    """Saves compiling. The launched jobs and the paged shards run on the C kernels."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
