"""The parts of benchmarks/script_accuracy.py."""
