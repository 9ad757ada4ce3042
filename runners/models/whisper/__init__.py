"""Whisper speech recognition. It may import all of runners but other families."""
