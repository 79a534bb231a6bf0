"""The ways in. Each gives the trace of a workload."""
