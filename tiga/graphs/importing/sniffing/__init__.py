"""Working out what a table means from its first rows, with a reason for each decision."""
