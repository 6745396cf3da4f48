"""The way out: edges and results as CSV, Parquet, Matrix Market, Arrow and SciPy."""
