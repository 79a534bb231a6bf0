"""Families of traces: finding them by tracing a few sizes, and those that are built in or were kept."""
