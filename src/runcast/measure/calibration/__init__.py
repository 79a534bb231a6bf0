"""What `calibrate` measures."""
