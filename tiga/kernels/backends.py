"""The choice of a back end."""

from __future__ import annotations

import os

from tiga.dtypes import CPU, Device
from tiga.kernels.c.runner import CRunner
from tiga.kernels.oracle import OracleRunner
from tiga.kernels.runner import Runner

_BACKENDS: dict[str, type[Runner]] = {"auto": CRunner, "native": CRunner, "python": OracleRunner}


def chosen_backend(device: Device = CPU) -> type[Runner]:
    """The runner for pages on `device`."""
    name = os.environ.get("TIGA_TENSOR_BACKEND") or "auto"
    if name not in _BACKENDS:
        raise ValueError(f"TIGA_TENSOR_BACKEND is one of {', '.join(_BACKENDS)}, not {name!r}")
    if device != CPU:
        raise RuntimeError(f"Tiga has no back end for device {device}; use device='cpu'")
    return _BACKENDS[name]
