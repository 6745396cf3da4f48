"""From users' files and tables to a `.gfg` store.

`sniffing` works out what a table means, and `readers` obey it and yield chunks of edges, with the
help of `text`. `numbering` turns ids into rows, `fields` gives attributes their types, and `csr`
sorts the edges by destination into the store. `pipeline` joins these stages.
"""

from tiga.graphs.importing.pipeline import import_edges

__all__ = ["import_edges"]
