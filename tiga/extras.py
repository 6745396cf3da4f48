"""The optional packages, and the extra of Tiga that brings each."""

from __future__ import annotations

import importlib
from types import ModuleType

EXTRAS = {
    "PIL": "viz",
    "matplotlib": "viz",
    "mpi4py": "mpi",
    "pyarrow": "parquet",
    "torch": "torch",
    "triton": "gpu",
    "xdsl": "mlir",
}


def require(module: str, purpose: str) -> ModuleType:
    """Import an optional module, or say which extra `purpose` needs."""
    package = module.partition(".")[0]
    extra = EXTRAS[package]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{purpose} needs {error.name or package}; run: pip install 'tiga[{extra}]'",
            name=error.name,
        ) from error
    return importlib.import_module(module)
