"""Passes over the edges of some rows only, which are read at random through a cache."""
