"""For `--growth` and `--rss`. PageRank's rows against peers are in `analytics.py`."""

from functools import partial

import tiga as tg
from benchmarks.rows.algorithms.common import Algorithm

ALGORITHMS = [
    Algorithm("pagerank", partial(tg.algorithms.pagerank, iterations=10)),
    Algorithm("components", tg.algorithms.connected_components),
]
