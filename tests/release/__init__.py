"""What release 0.1.0 offered. Later releases may add to it, and may not take from it.

These tests use only the supported surface, so they hold however the inside is arranged. The files
in data/ were written from that release. Add lines to pin more, and never change or remove one.
"""
