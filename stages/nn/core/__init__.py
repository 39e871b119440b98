"""What the named models and users' models have in common."""
