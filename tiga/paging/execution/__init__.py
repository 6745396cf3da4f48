"""From an expression to its value. Start at `realize`: it gets a program, binds it and runs it."""
