"""Terminal, HTML and JSON views."""
