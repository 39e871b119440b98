"""Start the ranks of a stage, here or on a cluster's workers; watch them; and end them together."""
