import pytest

from tests.tensors.support import BUDGET, Place


@pytest.fixture(params=[None, BUDGET], ids=["resident", "paged"])
def place(request, tmp_path):
    return Place(tmp_path, request.param)


@pytest.fixture
def paged(tmp_path):
    return Place(tmp_path, BUDGET)
