"""Safe file I/O: whole reads and writes, checksums, and atomic publishing."""
