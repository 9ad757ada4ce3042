"""Arithmetic: the native CPU kernels and their torch counterpart."""
