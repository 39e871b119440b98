"""Stores: immutable Zarr results under content keys, committed atomically."""
