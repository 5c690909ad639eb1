"""One typed function for each experiment. Each takes a model and settings and returns a result."""
