"""Traces that `torch.profiler` took of real runs. Nothing here imports torch."""
