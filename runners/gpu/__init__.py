"""Runners for NVIDIA GPUs. Only `device.py` calls CUDA; the rest also runs on CPU tensors."""
