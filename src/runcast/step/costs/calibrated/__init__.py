"""Pricing from a device's own operator timings."""
