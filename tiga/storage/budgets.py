"""Budgets as users write them, and the limits of the machine behind `"auto"`."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
UNLIMITED = 1 << 60

TIERS = ("device", "host-pinned", "ram", "nvme")
_ALIASES = {"host": "ram", "hbm": "device", "ssd": "nvme"}
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB", "PiB")


def power_of_two(most: int) -> int:
    """The largest up to `most`, or 1."""
    return 1 << max(most, 1).bit_length() - 1


def parse_budget(value: int | str) -> int:
    """Bytes from an integer, an IEC string such as `"512 MiB"`, or `"auto"`."""
    if isinstance(value, str):
        if value.strip() == "auto":
            return auto_budget()
        if match := re.fullmatch(rf"\s*([0-9]+)\s*({'|'.join(_UNITS)})?\s*", value):
            return int(match[1]) << 10 * _UNITS.index(match[2] or "B")
    elif not isinstance(value, bool) and hasattr(value, "__index__") and value >= 0:
        return operator.index(value)
    raise ValueError(
        f"{value!r} is not a budget; give a whole number of bytes, "
        "a size such as '512MiB' or '2GiB', or 'auto'"
    )


def parse_tiers(memory: Mapping[str, int | str]) -> dict[str, int]:
    """The limit of each tier that `memory` names, under the tier's canonical name."""
    if not isinstance(memory, Mapping):
        raise TypeError(f"memory maps tiers to budgets, such as {{'ram': {memory!r}}}")
    limits: dict[str, int] = {}
    for name, value in memory.items():
        tier = _ALIASES.get(name, name)
        if tier not in TIERS:
            raise ValueError(f"{name!r} is not a memory tier; use one of {', '.join(TIERS)}")
        if tier in limits:
            raise ValueError(f"the {tier} tier has two budgets; {name!r} is another name for it")
        if value == "auto" and tier != "ram":
            raise ValueError(f"'auto' is a budget for the ram tier only, not for {name!r}")
        limits[tier] = parse_budget(value)
    return limits


def format_bytes(count: float) -> str:
    for unit in _UNITS:
        if count < 1024 or unit == _UNITS[-1]:
            break
        count /= 1024
    return f"{count:.1f}".removesuffix(".0") + f" {unit}"


def auto_budget() -> int:
    """Half of the memory that this process may use; less if it already holds much of it."""
    import psutil

    limit = min([psutil.virtual_memory().total, *cgroup_limits()])
    free = limit - psutil.Process().memory_info().rss
    return int(max(min(limit // 2, free * 3 // 4), 8 * MiB))


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """The memory limits of this process's cgroups and their ancestors."""
    for group in cgroup_settings("memory", ("max", "high", "limit_in_bytes"), root):
        yield from (int(text) for text in group.values() if text.isdigit())


def cgroup_settings(controller: str, names: Sequence[str], root: Path) -> Iterator[dict[str, str]]:
    """Those of `names` that are set, for each cgroup of this process and ancestor, v1 and v2."""
    membership, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top = mount / controllers if (mount / controllers).is_dir() else mount / controller
            # A container often sees its own group at the mount point, whatever the path says.
            inner = PurePosixPath(group.lstrip("/"))
            for folder in (inner, *inner.parents):
                files = {name: top / folder / f"{controller}.{name}" for name in names}
                yield {n: f.read_text().strip() for n, f in files.items() if os.access(f, os.R_OK)}
