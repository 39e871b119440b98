"""What a model is trained for and scored by: tasks, labels, losses and metrics."""
