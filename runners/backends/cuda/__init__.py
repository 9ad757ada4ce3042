"""cuBLAS and Triton kernels. Only device.py calls CUDA, so the rest also runs on CPU tensors.

It may import the torch back end.
"""
