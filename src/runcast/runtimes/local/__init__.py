"""llama.cpp and MLX: the engines that people run on their own machines."""
