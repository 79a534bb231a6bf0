"""The HTTP API and the pages. The server runs no code but runcast's own."""
