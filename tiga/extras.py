"""Optional packages, imported on first use."""

from __future__ import annotations

import importlib
from types import ModuleType

_DISTRIBUTIONS = {"PIL": "pillow"}  # where pip's name is not the module's


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional module, or say how to install it for `purpose`."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        # Not an extra of ours: Tiga is installed from a clone, which pip would not find by name.
        command = f"pip install {_DISTRIBUTIONS.get(package, package)}"
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name or package}; run: {command}", name=error.name
        ) from error
    return importlib.import_module(module)
