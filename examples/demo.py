"""The main job, start to finish: an edge file several times the memory budget, then PageRank."""

import argparse
import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

CHUNK = 1 << 18


def write_edges(path, edges):
    """Links between seven-digit ids, a few of which are far more popular than the rest."""
    random, nodes = np.random.default_rng(0), edges // 16
    with gzip.open(path, "wb", compresslevel=1) as file:
        file.write(b"source\ttarget\n")
        for done in range(0, edges, CHUNK):
            count = min(CHUNK, edges - done)
            ends = 10**6 + (random.random((count, 2)) ** [1, 3] * nodes).astype(np.int32)
            text = np.empty((count, 2, 8), np.uint8)
            text[..., :7] = ends[..., None] // 10 ** np.arange(
                6, -1, -1, dtype=np.int32
            ) % 10 + ord("0")
            text[..., 7] = ord("\t"), ord("\n")
            file.write(text)


def tiga(folder, *arguments):
    print("\n$ tiga", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "tiga", *arguments], cwd=folder, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, default=1 << 25)
    parser.add_argument("--memory", default="32MiB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        print(f"Writing {options.edges:,} edges, {options.edges >> 16} MiB of text", flush=True)
        write_edges(Path(folder, "edges.txt.gz"), options.edges)
        tiga(folder, "import", "edges.txt.gz", "g.gfg", "--memory", options.memory)
        tiga(folder, "inspect", "g.gfg")
        tiga(folder, "run", "pagerank", "g.gfg", "--top", "10", "--memory", options.memory)


if __name__ == "__main__":
    main()
