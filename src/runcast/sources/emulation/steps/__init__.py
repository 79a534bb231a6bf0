"""Watching the script until it has shown its steady step."""
