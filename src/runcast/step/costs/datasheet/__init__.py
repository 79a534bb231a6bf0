"""Pricing from datasheet figures and fitted parameters."""
