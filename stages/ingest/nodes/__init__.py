"""The node set, and what each node has: a row of a matrix, a label and a split."""
