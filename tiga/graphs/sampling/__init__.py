"""Drawing neighbours at random: one hop for `Graph.sample_neighbors`, several for mini-batches."""
