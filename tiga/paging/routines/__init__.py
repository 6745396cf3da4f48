"""Work that is not a kernel's pass: matrix products, gathers, scans and the like."""
