"""Timing whole workloads, for benchmark records."""
