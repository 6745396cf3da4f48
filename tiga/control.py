"""Staged loops."""

from tiga.tensors.control import Repeat, While, repeat, while_loop

__all__ = ["Repeat", "While", "repeat", "while_loop"]
