"""From a kernel description to running code."""
