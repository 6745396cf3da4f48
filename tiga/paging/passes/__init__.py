"""Running one pass of a kernel. Start at `kernel_pass`: it surveys, plans, binds and runs."""
