"""What a real run spent its time on, and what would make it faster."""
