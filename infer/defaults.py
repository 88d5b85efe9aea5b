"""Defaults that the command line shows without importing PyTorch."""

THRESHOLD = 0.3
