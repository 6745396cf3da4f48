"""The external sort, and the radix sort that it runs in memory."""
