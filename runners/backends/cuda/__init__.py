"""Libraries' GPU kernels where they apply, and our own in Triton where they do not.

Only device.py calls CUDA itself. It may import the torch back end.
"""
