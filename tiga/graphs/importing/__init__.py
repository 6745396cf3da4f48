"""From users' edge files to a `.gfg` store.

A reader for each format (`sources`) yields chunks of edges. `relabel` turns their ids into
rows, and `csr` sorts them by destination into the store. `pipeline` joins the three.
"""

from tiga.graphs.importing.pipeline import import_edges

__all__ = ["import_edges"]
