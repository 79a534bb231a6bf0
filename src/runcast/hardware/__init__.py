"""The device catalogue, and the description of this host."""
