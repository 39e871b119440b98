"""The table of edges: which of its columns are the endpoints, and whether it means the graph that it is read as."""
