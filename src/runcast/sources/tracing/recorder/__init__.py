"""Seeing every operator, with its tensors, memory and module."""
