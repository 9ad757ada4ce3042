"""The Triton kernels. They store in the buffers' type and compute in float32.

A name in capitals is fixed when a kernel is compiled. Row counts come from the grid or from memory,
so no batch size compiles anything.
"""
