"""What `tools/gpu_check` runs. It imports only Torch, Triton, NumPy, psutil and pytest."""
