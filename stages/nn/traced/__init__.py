"""A user's own PyG model: traced, cut at its layers, and checked against the whole."""
