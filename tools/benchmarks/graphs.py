"""Seeded R-MAT and uniform graphs, in each form that a contender starts from."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tiga as tg

KINDS = ("uniform", "rmat")
QUADRANTS = (0.57, 0.19, 0.19, 0.05)  # Graph500's
CHUNK = 1 << 18
LEVELS = 4  # of R-MAT's recursion, drawn together from one table


@dataclass(frozen=True)
class Workload:
    kind: str
    scale: int  # there are 2^scale nodes
    edges: int
    folder: Path

    @property
    def nodes(self):
        return 1 << self.scale

    def path(self, suffix):
        return self.folder / f"{self.kind}-{self.scale}-{self.edges}{suffix}"

    def chunks(self):
        random = np.random.default_rng(self.scale)
        table = rmat_table()
        for start in range(0, self.edges, CHUNK):
            count = min(CHUNK, self.edges - start)
            if self.kind == "uniform":
                yield tuple(random.integers(self.nodes, size=(2, count), dtype=np.int32))
                continue
            pairs = np.zeros(count, np.uint64)  # a source and a destination in each
            for _ in range(0, self.scale, LEVELS):
                pairs <<= np.uint64(LEVELS)
                pairs |= table.take(random.integers(1 << 16, size=count, dtype=np.uint16))
            ends = pairs.view(np.uint32) & np.uint32(self.nodes - 1)
            # As in Graph500, scramble the numbering, so that the hubs are not neighbours.
            for _ in range(2):
                ends *= np.uint32(0x9E3779B1)
                ends &= np.uint32(self.nodes - 1)
                ends ^= ends >> np.uint32(self.scale // 2)
            yield tuple(ends.view(np.int32).reshape(-1, 2).T)

    def store(self):
        path = self.path(".gfg")
        if not path.exists():
            tg.import_edges(
                self.chunks(), path, num_nodes=self.nodes, memory="1GiB", progress=False
            )
        return path

    def csr(self):
        """The store's offsets and columns, read without Tiga."""
        offsets = np.fromfile(self.store() / "row_ptr.bin", "<i8").astype(np.int32)
        return offsets, np.fromfile(self.store() / "col_idx.bin", "<i4")

    def text(self):
        import pyarrow as pa
        from pyarrow import csv

        path = self.path(".txt")
        if not path.exists():
            schema = pa.schema({"src": pa.int32(), "dst": pa.int32()})
            options = csv.WriteOptions(include_header=False, delimiter="\t")
            with csv.CSVWriter(path, schema, write_options=options) as writer:
                for ends in self.chunks():
                    writer.write(pa.record_batch(list(ends), schema))
        return path

    def features(self, width):
        path = self.path(f"-{width}.npy")
        if not path.exists():
            np.save(path, np.random.default_rng(0).random((self.nodes, width), np.float32))
        return path


def rmat_table():
    """For each 16-bit random number, the next bits of a source and of a destination."""
    chances, bits = np.ones(1), np.zeros(1, np.uint64)
    corners = np.array([0, 1, 1 << 32, 1 << 32 | 1], np.uint64)
    for _ in range(LEVELS):
        chances = np.outer(chances, QUADRANTS).ravel()
        bits = (bits[:, None] << np.uint64(1) | corners).ravel()
    return bits[np.cumsum(chances).searchsorted((np.arange(1 << 16) + 0.5) / (1 << 16))]


def drop_from_cache(*folders):
    """Make the next read of every file under `folders` come from the disk."""
    for path in (path for folder in folders for path in Path(folder).rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
