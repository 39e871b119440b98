"""A stage's Dask tasks: how they are sized, where they run, and the journal of those that finished."""
