"""The external sort that builds every stored graph's edges and tiles."""
