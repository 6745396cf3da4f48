"""Graph algorithms from a store, against libraries that have the graph in RAM."""
