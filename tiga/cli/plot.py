"""`--plot`: the degree distribution."""

from __future__ import annotations

import io
from collections import Counter
from pathlib import Path

import numpy as np

import tiga as tg
from tiga.cli.results import chunks
from tiga.cli.terminal import printable
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.handles import NewFile


def plot_degrees(store: Path, picture: Path) -> None:
    from matplotlib.figure import Figure

    with staged_file(picture, overwrite=True) as new, NewFile(new) as file:
        graph = tg.Graph.open(store)
        figure = Figure(figsize=(7, 4.5), dpi=150, layout="constrained")
        axes = figure.add_subplot(xscale="log", yscale="log", xlabel="degree", ylabel="nodes")
        largest_degree = largest_count = 1
        for name, marker, degrees in (("in", "o", graph.in_degree), ("out", "x", graph.out_degree)):
            counts = _count_values(degrees())
            zeros = counts.pop(0, 0)  # a logarithmic axis has no place for them
            label = f"{name}-degree" + (f" (and {zeros:,} at 0)" if zeros else "")
            axes.plot(list(counts), list(counts.values()), marker, ms=4, alpha=0.7, label=label)
            largest_degree = max([largest_degree, *counts])
            largest_count = max([largest_count, *counts.values()])
        axes.set(xlim=(0.8, max(largest_degree * 1.5, 10)), ylim=(0.7, max(largest_count * 2, 10)))
        axes.set_title(
            f"Degree distribution of {printable(store.resolve().name)}", parse_math=False
        )
        axes.grid(alpha=0.3)
        axes.legend()
        image = io.BytesIO()
        figure.savefig(image, format=picture.suffix[1:].lower())
        file.write(image.getvalue())


def _count_values(degrees: tg.Tensor) -> Counter[int]:
    """Small whatever the graph: E edges allow about sqrt(2 E) different degrees."""
    counts: Counter[int] = Counter()
    for chunk in chunks(degrees):
        values, times = np.unique(chunk, return_counts=True)
        counts.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
    return counts
