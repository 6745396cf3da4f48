"""Turning ids into rows, and texts into codes: each becomes its rank among the distinct ones."""
