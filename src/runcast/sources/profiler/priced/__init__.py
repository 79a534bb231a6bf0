"""A profiler trace under the step model: what its operators should take, and what they would take elsewhere."""
