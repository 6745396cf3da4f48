"""PyTorch Geometric models on graphs larger than memory.

No layer is rewritten. `edge_index` becomes a handle, and what a layer gathers through it becomes a
traced expression, so PyG's own code runs as it is until it scatters. That runs one kernel.
"""

from tiga.extras import require

require("torch_geometric", "tiga.pyg")

from tiga.pyg.conversion import convert  # noqa: E402
from tiga.pyg.data import load, save  # noqa: E402
from tiga.pyg.loaders.links import LinkNeighborLoader  # noqa: E402
from tiga.pyg.loaders.nodes import NeighborLoader  # noqa: E402

__all__ = ["LinkNeighborLoader", "NeighborLoader", "convert", "load", "save"]
