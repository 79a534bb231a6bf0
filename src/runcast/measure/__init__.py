"""Time workloads and operators."""
