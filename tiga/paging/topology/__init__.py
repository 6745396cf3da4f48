"""Relations, and the layouts that are derived from them."""
