"""The way out: edges and results as CSV, Parquet, Matrix Market and Arrow."""
