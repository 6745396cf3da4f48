"""`Graph.to_scipy`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tiga.graphs.arguments import edge_weights
from tiga.graphs.attributes import Attributes
from tiga.paging.topology.relations import Checked, Relation, index_dtype


def to_scipy(relation: Relation, attributes: Attributes, weight: Any) -> Any:
    """Its arrays are the caller's own: copies, outside the budget."""
    from scipy.sparse import csr_array

    if weight is None:
        values = np.ones(relation.num_edges)
    else:
        rows = edge_weights(relation, attributes, weight)
        # SciPy has no halves, and would add up bools by `or`.
        values = rows.whole().astype(
            {"e": "f4", "E": "f4", "?": "f8"}.get(rows.dtype.char, rows.dtype), copy=False
        )
    dtype = index_dtype(max(relation.num_src, relation.num_dst, relation.num_edges) + 1)
    columns, offsets = (Checked(relation, part, dtype).whole() for part in ("columns", "offsets"))
    return csr_array((values, columns, offsets), (relation.num_dst, relation.num_src))
