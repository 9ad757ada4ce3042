"""Reads checkpoints, quantized formats, LoRA adapters and shards. It may import interface."""
