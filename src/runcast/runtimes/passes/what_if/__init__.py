"""A recorded trace as it would be after a change to its script, so that advice can be priced without a new run."""
