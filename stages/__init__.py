"""The graph work: one folder for each stage, and `graph` for what they share."""
