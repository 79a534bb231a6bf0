"""The tables of today's kernels: which kernels each row timed, and how."""
