"""Reports: what they hold, how each kind of answer becomes one, and how they are shown."""
