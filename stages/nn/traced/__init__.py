"""A user's own PyG model: traced, checked against the whole, and cut into steps."""
