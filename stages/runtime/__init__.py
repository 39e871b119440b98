"""Plan and run programs on a tiled graph, within the budget. Callers start from `session.Session`."""
