"""MessagePassing, its reducers, and the bridge to Torch."""
