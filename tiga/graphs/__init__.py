"""Graph, its constructors, and the ways into and out of a store."""
