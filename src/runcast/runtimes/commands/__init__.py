"""The commands that start a planned deployment, in a file for each serving engine."""
