"""Run a user's model on small graphs, and write down each of torch's operations that it calls."""
