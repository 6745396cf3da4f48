"""The rows of the table. Each module here, at any depth, may list some in `ROWS`."""
