"""Learning cost models from measurements."""
