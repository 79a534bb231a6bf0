"""Run a workload and record its trace."""
