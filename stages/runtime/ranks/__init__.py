"""Share a session among ranks: which rows each owns, which it needs of the others, and how those get there."""
