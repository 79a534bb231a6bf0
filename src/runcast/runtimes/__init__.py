"""From a trace to the kernels that one device launches, and the memory that it holds."""
