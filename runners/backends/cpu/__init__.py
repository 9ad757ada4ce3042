"""The native CPU kernels, with their C++ source in csrc/. It may import the torch back end."""
