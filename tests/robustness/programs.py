"""Message passing programs whose results are easy to check."""

import tiga as tg


class Gather(tg.MessagePassing):
    def __init__(self, reducer=None):
        self.reducer = reducer or tg.sum()

    def edge(self, src, dst, edge):
        return src.x


class Weighted(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x * edge.w
