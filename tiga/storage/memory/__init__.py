"""RAM and scratch space under a budget: accounts, buffers, blocks and scopes."""
