import os
import sys

import pytest

import tiga.paging.execution.realize  # noqa: F401  (so that all who choose a back end can be found)
from tests.device.backends import late_c
from tests.device.card import CUDA, LateCard
from tiga.dtypes import CPU
from tiga.kernels.backends import chosen_backend
from tiga.storage.device import accelerator
from tiga.storage.memory.scope import current_scope


@pytest.fixture
def late_card(monkeypatch):
    """`"cuda"` is the test device, which runs the C kernels."""
    card = LateCard()
    card.backend = late_c(card)
    monkeypatch.setitem(accelerator.attached, CUDA, card)
    monkeypatch.setattr(current_scope().memory, "devices", {})

    def choose(device=CPU):
        return chosen_backend() if device is CPU else card.backend

    for name, module in list(sys.modules.items()):
        if name.startswith("tiga.") and vars(module).get("chosen_backend") is chosen_backend:
            monkeypatch.setattr(module, "chosen_backend", choose)
    yield card
    assert not card.races


@pytest.fixture
def card(request):
    """The test device, or under `tools/gpu_check` the real one."""
    if os.environ.get("TIGA_TEST_DEVICE") == "cuda":
        return accelerator.accelerator(CUDA)
    return request.getfixturevalue("late_card")
