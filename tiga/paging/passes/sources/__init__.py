"""The ways to bring source fields to the edges of a page. Each is one class in `STRATEGIES`."""

from tiga.paging.passes.sources.base import SourceStrategy
from tiga.paging.passes.sources.blocks import SourceBlocks
from tiga.paging.passes.sources.coalesced import CoalescedReads
from tiga.paging.passes.sources.panels import ColumnPanels
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.passes.sources.shuffle import Shuffle
from tiga.paging.passes.sources.tiled import TiledSources
from tiga.paging.passes.sources.used import OnlyUsedSources

STRATEGIES: list[type[SourceStrategy]] = [
    TiledSources,
    ResidentSources,
    CoalescedReads,
    SourceBlocks,
    ColumnPanels,
    OnlyUsedSources,
    Shuffle,
]
