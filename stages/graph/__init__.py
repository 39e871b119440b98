"""The stored graph: its facts, edges, tiles and features."""
