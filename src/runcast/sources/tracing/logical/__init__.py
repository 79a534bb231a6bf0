"""Operators that every device runs its own way, recorded as one each."""
