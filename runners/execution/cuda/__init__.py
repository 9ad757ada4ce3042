"""The runners and the sampler for NVIDIA GPUs. They may import the shared runners."""
