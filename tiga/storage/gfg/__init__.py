"""The `.gfg` store: a folder with a graph's CSR arrays, its fields and its node ids."""

from tiga.storage.gfg.ids import NodeIds
from tiga.storage.gfg.manifest import DegreeStatistics
from tiga.storage.gfg.store import Store
from tiga.storage.gfg.writer import StoreWriter

__all__ = ["DegreeStatistics", "NodeIds", "Store", "StoreWriter"]
