"""PyG's neighbour loaders, on graphs and features that may be on disk.

A batch passes three stages. Threads draw it (`graphs/sampling`), threads gather its fields
(`fields`), and the caller's own thread makes a `Data` of it and applies the transform.
"""
