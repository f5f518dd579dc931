"""Training: one dataset reader, cache and loop behind both the nodes and the command."""
