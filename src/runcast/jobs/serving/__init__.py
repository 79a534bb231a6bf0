"""A language model under load: what an engine step costs, the scheduler, the cache and the requests."""
