"""Algorithms that follow paths, in time proportional to the edges that they meet."""
