"""One function for each kind of answer, which builds its `Report`."""
