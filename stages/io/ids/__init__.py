"""Node ids: the row of each of the user's ids, and files that list nodes."""
