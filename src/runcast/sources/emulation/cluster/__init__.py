"""Standing in for the other ranks, all of which are taken to do what rank 0 does."""
