"""The kernel interface in plain torch, as reference and fall-back. It imports no other back end."""

TORCH = "torch"  # This back end's name among the CPU's kernel variants.
