"""One pass for each kind of parallelism."""
