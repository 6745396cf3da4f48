import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def oracle(monkeypatch):
    """For breadth: each layer would otherwise cost several runs of the compiler."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
