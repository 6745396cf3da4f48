import pytest

from tests.messages.support import PLANS, take_plan


@pytest.fixture(params=PLANS)
def plan(request):
    take_plan(request.param)
    return request.param


@pytest.fixture
def oracle(monkeypatch):
    """For tests of tracing, which have no need to compile anything."""
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
