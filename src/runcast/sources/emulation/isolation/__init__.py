"""Keeping a script from changing anything outside its scratch folder."""
