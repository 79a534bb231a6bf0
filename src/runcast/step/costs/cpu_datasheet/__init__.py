"""Kernel costs of PyTorch on a CPU, from its datasheet."""
