"""What local_accuracy.py is made of."""
