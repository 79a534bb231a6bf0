"""Skipping ahead in a script's loops, to see what its first steps do not show."""
