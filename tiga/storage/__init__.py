"""Budgets, the buffer manager, row sources and file formats."""
