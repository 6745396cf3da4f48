"""Attributes: finding their types, and joining those of nodes to their rows."""
