"""Running an unchanged script that believes it has GPUs, and recording its steps."""
