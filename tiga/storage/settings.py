"""Settings from the environment, and the check of a setting that is a count."""

from __future__ import annotations

import os
from numbers import Integral

# Each call reads several settings, and `os.environ` takes eight times as long to find one missing.
_environment: dict[bytes, bytes] = os.environb._data  # type: ignore[attr-defined]


def setting(name: str) -> str:
    """An environment variable as it is now; empty if it is not set."""
    return _environment.get(name.encode(), b"").decode(errors="surrogateescape")


def integer_setting(name: str) -> int | None:
    text = setting(name).strip()
    return positive_integer(int(text) if text.isdecimal() else text, name) if text else None


def positive_integer(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
