"""The JSON objects that describe files: read with suspicion, and sealed against edits."""

from __future__ import annotations

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

from tiga.dtypes import DTYPES, NumpyDType, Shape, category
from tiga.storage.files.checksums import new_hash
from tiga.storage.files.handles import damaged

MAX_RANK = 64  # NumPy's own limit
MAX_COUNT = 2**63 - 1

T = TypeVar("T")


def canonical(values: dict[str, Any]) -> bytes:
    return json.dumps(values, sort_keys=True, separators=(",", ":")).encode()


def sealed(values: dict[str, Any]) -> dict[str, Any]:
    """`values` with the key `checksum`, which covers all the others."""
    others = {key: value for key, value in values.items() if key != "checksum"}
    return others | {"checksum": new_hash(canonical(others)).hexdigest()}


class Metadata:
    """A JSON object from the file `path`. A missing or ill-formed value is a ValueError."""

    def __init__(self, values: object, path: Path) -> None:
        if not isinstance(values, dict):
            raise damaged(path, f"it has {values!r:.60} where a JSON object belongs")
        self.values: dict[str, Any] = values
        self.path = path

    @classmethod
    def parse(cls, text: bytes, path: Path) -> Metadata:
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise damaged(path, f"its JSON cannot be read ({error})") from None
        return cls(values, path)

    def check_seal(self) -> None:
        if self.values.get("checksum") != sealed(self.values)["checksum"]:
            raise damaged(self.path, "its description of the data fails its checksum")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.values.get(key, default)
        if type(value) is not kind:
            raise self.invalid(key)
        return value

    def child(self, key: str) -> Metadata:
        return Metadata(self.get(key, dict), self.path)

    def count(self, key: str, least: int = 0, default: int | None = None) -> int:
        value = self.get(key, int, default)
        if not least <= value <= MAX_COUNT:
            raise self.invalid(key)
        return value

    def choice(self, key: str, options: Collection[str]) -> str:
        value = self.get(key, str)
        if value not in options:
            raise self.invalid(key)
        return value

    def dtype(self, key: str) -> NumpyDType:
        return DTYPES[self.choice(key, DTYPES)].dtype

    def shape(self, key: str) -> Shape:
        lengths = self.get(key, list)
        if len(lengths) > MAX_RANK:
            fault = f"a shape has {len(lengths)} axes, and the limit is {MAX_RANK} axes"
            raise damaged(self.path, fault)
        if not is_shape(lengths):
            raise self.invalid(key)
        return tuple(lengths)

    def invalid(self, key: str) -> ValueError:
        if key not in self.values:
            return damaged(self.path, f"it lacks the key {key!r}")
        return damaged(self.path, f"{key!r} cannot be {self.values[key]!r:.60}")


def is_shape(lengths: Collection[object]) -> bool:
    """Whether NumPy could give an array of any element type this shape."""
    counts = [length for length in lengths if type(length) is int and length >= 0]
    if not len(counts) == len(lengths) <= MAX_RANK:
        return False
    return math.prod(max(count, 1) for count in counts) <= MAX_COUNT // 16


def require_numbers(dtype: NumpyDType, name: object) -> None:
    if category(dtype) not in "bifc":
        raise TypeError(f"{name} holds {dtype}, and only arrays of numbers can be used")
