"""Timing single operators."""
