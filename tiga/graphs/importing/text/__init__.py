"""Delimited text: from a file to blocks of lines, and from those to arrays."""
