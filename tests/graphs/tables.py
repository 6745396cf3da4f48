"""Stores with every kind of field, and their contents as data frames."""

import numpy as np
import pandas as pd

import tiga as tg
from tiga.storage.formats.gfg import StoreWriter, Texts

KINDS = ["", "a, b", "likes", "żyje"]


def random_edges(nodes=60, edges=3000, seed=0):
    """With loops, duplicates, reverses, isolated nodes and one row longer than a page."""
    random = np.random.default_rng(seed)
    src, dst = random.integers(2, nodes - 3, (2, edges))
    dst[: edges // 2] = 7
    frame = pd.DataFrame(
        {
            "source": src,
            "target": dst,
            "weight": random.choice([0.5, 1.0, 2.0, np.nan], edges),
            "count": random.integers(2, size=edges).astype(np.int32),
            "kind": random.integers(-1, len(KINDS), edges).astype(np.int32),
        }
    )
    return frame.sort_values("target", kind="stable", ignore_index=True)


def write(path, edges, ids, nodes=None):
    """`edges` has rows for its ends, and is sorted by target."""
    with StoreWriter(path) as writer:
        writer.begin(len(ids), len(ids))
        writer.add_degrees(np.bincount(edges.target, minlength=len(ids)))
        writer.add_columns(edges.source.to_numpy())
        is_text = isinstance(ids[0], str)
        writer.add_ids(Texts.of([x.encode() for x in ids]) if is_text else np.asarray(ids))
        columns = {("edge", name): edges[name].to_numpy() for name in edges.columns[2:]}
        columns |= {("node", name): values for name, values in (nodes or {}).items()}
        for (role, name), values in columns.items():
            writer.field(role, name, values.shape[1:], values.dtype).append(values)
            if name == "kind":
                writer.add_categories(role, name, Texts.of([x.encode() for x in KINDS]))
            if name == "when":
                writer.times.add((role, name))
    return tg.load(path)


def frame_of(graph):
    offsets, columns = map(np.asarray, graph.resolve_csr())
    ends = {"source": columns, "target": np.arange(graph.num_dst).repeat(np.diff(offsets))}
    fields = {name: rows.whole() for name, rows in graph.attributes.fields["edge"].items()}
    return pd.DataFrame(ends | fields).astype({"source": "int64"})


def assert_edges(graph, expected):
    pd.testing.assert_frame_equal(frame_of(graph), expected.reset_index(drop=True))
