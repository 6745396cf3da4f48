"""Fit a linear model to a file that is eight times the memory budget, and save its predictions.

Run it as `python examples/out_of_core.py [BUDGET_IN_MIB]`.
"""

import sys
import tempfile
from pathlib import Path

import tiga as tg

FEATURES, STEPS, RATE = 16, 6, 1.0


def main(budget: int, folder: Path) -> None:
    rows = 8 * budget // (FEATURES * tg.float32.itemsize)
    with tg.execution(memory={"ram": budget}, spill_dir=folder, eviction="lru") as run:
        # A lazy value goes to its file page by page. These features are orthogonal waves.
        phases = tg.arange(rows, dtype=tg.float64).unsqueeze(1) * tg.arange(1, FEATURES + 1)
        phases.sin().astype(tg.float32).save(folder / "features.npy")

        x = tg.open_array(folder / "features.npy")
        truth = tg.arange(FEATURES, dtype=tg.float32).unsqueeze(1)
        y = (x @ truth).realize()

        weights = tg.zeros((FEATURES, 1), requires_grad=True)
        for step in range(STEPS):
            loss, slope = tg.autograd.joint_plan(((x @ weights - y) ** 2).mean(), weights).run()
            print(f"step {step}: loss {loss.item():.6f}")
            # A new leaf, so that this step's history and saved values can be freed.
            weights = tg.tensor(weights - RATE * slope, requires_grad=True)

        (x @ weights).save(folder / "predictions.npy")
        print(f"largest error in a weight: {abs(weights - truth).max().item():.6f}")
        print(f"peak RAM: {run.memory_report()['peak_bytes']['ram']} of {budget} bytes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(int(sys.argv[1] if sys.argv[1:] else 16) << 20, Path(directory))
