import pytest


@pytest.fixture
def oracle(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
