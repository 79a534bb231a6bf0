"""Following any command to the Python process in it that trains."""
