"""Searching devices, batches and layouts."""
