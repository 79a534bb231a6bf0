"""Standing in for the parts of libraries that need weights, a GPU or an account."""
