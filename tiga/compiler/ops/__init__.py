"""The table of operations. Calling one checks its operands and builds its node."""
