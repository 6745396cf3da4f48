"""The `.gfg` store: a folder with a graph's CSR arrays, its fields and its node ids."""

from tiga.storage.formats.gfg.ids import NodeIds
from tiga.storage.formats.gfg.manifest import DegreeStatistics
from tiga.storage.formats.gfg.store import Store
from tiga.storage.formats.gfg.texts import TextColumn, Texts
from tiga.storage.formats.gfg.writer import StoreWriter

__all__ = ["DegreeStatistics", "NodeIds", "Store", "StoreWriter", "TextColumn", "Texts"]
