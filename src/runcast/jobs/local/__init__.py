"""Questions about llama.cpp and MLX on the machines that people own."""
