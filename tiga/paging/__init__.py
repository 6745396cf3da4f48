"""Relations, plans that fit the budget, and the executor that follows them."""
