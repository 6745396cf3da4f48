import pytest


@pytest.fixture
def oracle(monkeypatch):
    """For tests of the mathematics, which would spend their time compiling."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
