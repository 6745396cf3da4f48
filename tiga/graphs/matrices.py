"""`Graph.to_scipy`."""

from __future__ import annotations

from typing import Any

import numpy as np

from tiga.graphs.arguments import checked_field, elements
from tiga.graphs.attributes import Attributes
from tiga.paging.topology.relations import Checked, Relation, index_dtype


def to_scipy(relation: Relation, attributes: Attributes, weight: Any) -> Any:
    """Its arrays are the caller's own: copies, outside the budget."""
    from scipy.sparse import csr_array

    if weight is None:
        values = np.ones(relation.num_edges)
    else:
        if isinstance(weight, str):
            rows = attributes.edge_field(weight)
            if ("edge", weight) in attributes.categories:
                raise TypeError(f"{weight!r} holds texts, which cannot be weights")
        else:
            rows = elements(checked_field(relation, "edge", "weight", weight), "weight")
        if len(rows.shape) != 1:
            raise ValueError(f"a weight is one number for each edge, not of shape {rows.shape}")
        # SciPy has no halves, and would add up bools by `or`.
        values = rows.whole().astype(
            {"e": "f4", "E": "f4", "?": "f8"}.get(rows.dtype.char, rows.dtype), copy=False
        )
    dtype = index_dtype(max(relation.num_src, relation.num_dst, relation.num_edges) + 1)
    columns, offsets = (Checked(relation, part, dtype).whole() for part in ("columns", "offsets"))
    return csr_array((values, columns, offsets), (relation.num_dst, relation.num_src))
