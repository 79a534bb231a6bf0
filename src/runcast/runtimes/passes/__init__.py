"""What an engine, a number format or a library changes in a step."""
