"""A stage's Dask tasks: their graphs and sizes, where they run, and the journal of those that finished."""
