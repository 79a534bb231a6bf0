"""The cost model for the kernels of llama.cpp and MLX, on GPUs and CPUs."""
