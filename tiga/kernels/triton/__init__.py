"""The Triton back end: the same kernels on a GPU, or in Triton's interpreter."""
