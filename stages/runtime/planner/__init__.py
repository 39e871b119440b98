"""Choose the size of the blocks, and what stays in memory, from what the ops declare."""
