"""Communities: groups of nodes with more edges among them than to the rest."""
