"""Settings for the work that follows."""

from tiga.storage.memory.scope import ExecutionScope, auto_offload, execution

__all__ = ["ExecutionScope", "auto_offload", "execution"]
