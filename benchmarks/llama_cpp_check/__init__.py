"""What `llama_cpp_memory.py` writes, runs and compares."""
