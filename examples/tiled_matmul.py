"""Multiply two matrices on disk, tile by tile, when each is four times the memory budget.

Run it as `python examples/tiled_matmul.py [BUDGET_IN_MIB]`.
"""

import math
import sys
import tempfile
from pathlib import Path

import tiga as tg
import tiga.language as tl

M, K, N = map(tg.compiler.Dim, "MKN")


@tg.jit
def matmul(
    a: tl.Tensor[[M, K], tg.float32],
    b: tl.Tensor[[K, N], tg.float32],
    out: tl.Tensor[[M, N], tg.float32, tl.Output],
    tile: int,
):
    left, right = tg.empty((tile, tile)), tg.empty((tile, tile))
    for i in range(0, out.shape[0], tile):
        for j in range(0, out.shape[1], tile):
            total = tg.zeros((tile, tile))
            for k in range(0, a.shape[1], tile):
                tl.load(left, a, [i, k])  # a tile that hangs over the edge is filled with zeros
                tl.load(right, b, [k, j])
                total = total + left @ right
            tl.store(out, total, [i, j])


def main(budget: int, folder: Path) -> int:
    """Write a.npy, b.npy and their product c.npy to `folder`. Returns the peak RAM in bytes."""
    size, tile = math.isqrt(budget) + 1, math.isqrt(budget // 32)
    with tg.execution(memory={"ram": budget}, spill_dir=folder) as run:
        index = tg.arange(size, dtype=tg.float32)
        (index.unsqueeze(1) + 2 * index).sin().save(folder / "a.npy")
        (3 * index.unsqueeze(1) - index).cos().save(folder / "b.npy")

        a, b = tg.open_array(folder / "a.npy"), tg.open_array(folder / "b.npy")
        c = tg.zeros((size, size)).spill()
        matmul(a, b, c, tile)
        c.save(folder / "c.npy")
        peak = run.memory_report()["peak_bytes"]["ram"]
    print(f"{size} x {size} in tiles of {tile}: {matmul.profile}")
    print(f"peak RAM: {peak} of {budget} bytes")
    return peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(int(sys.argv[1] if sys.argv[1:] else 4) << 20, Path(directory))
