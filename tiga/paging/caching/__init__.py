"""Random access to row sources, from Python and from C, with the rows most used kept in RAM."""
