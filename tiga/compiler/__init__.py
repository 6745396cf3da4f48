"""The IR, its operations, gradients and fusion. Nothing here touches data."""
