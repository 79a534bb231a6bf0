"""PyTorch as it runs by default: one operator at a time."""

from runcast.runtimes.runtime import Runtime

RUNTIMES = (Runtime(name="eager"),)
