"""One trace for many sizes: where a model runs the same ops at each, only the numbers in its trace change."""
