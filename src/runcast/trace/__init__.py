"""Operator and trace data; FLOP and byte formulas."""
