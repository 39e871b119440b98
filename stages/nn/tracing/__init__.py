"""The values that a model computes on nodes and edges, which hold for any graph and any part of it."""
