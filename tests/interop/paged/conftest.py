import pytest


@pytest.fixture
def oracle(monkeypatch):
    """For a test of meaning that would otherwise compile dozens of kernels."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
