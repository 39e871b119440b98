"""The user's own training loop."""
