"""A name, config or factory becomes a runnable workload."""
