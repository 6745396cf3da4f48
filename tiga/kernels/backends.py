"""The choice of a back end."""

from __future__ import annotations

from collections.abc import Hashable

from tiga.dtypes import CPU, Device
from tiga.kernels.c.runner import CRunner
from tiga.kernels.oracle import OracleRunner
from tiga.kernels.runner import Runner
from tiga.storage.settings import setting

_NAMES = ("auto", "native", "python", "triton")


def backend_settings() -> Hashable:
    """What a pass on the CPU takes from the environment when it is bound."""
    return tuple(map(setting, ("TIGA_TENSOR_BACKEND", "CC", "TIGA_CFLAGS", "TIGA_NUM_THREADS")))


def chosen_backend(device: Device = CPU) -> type[Runner]:
    """The runner for pages on `device`. A GPU has only one; the environment chooses the CPU's."""
    name = setting("TIGA_TENSOR_BACKEND") or "auto"
    if name not in _NAMES:
        raise ValueError(f"TIGA_TENSOR_BACKEND is one of {', '.join(_NAMES)}, not {name!r}")
    if device is CPU and name != "triton":
        return OracleRunner if name == "python" else CRunner
    from tiga.kernels.triton.runner import InterpretedRunner, TritonRunner

    return InterpretedRunner if device is CPU else TritonRunner
