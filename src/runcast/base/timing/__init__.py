"""Samples, statistics, noise checks and core pinning."""
