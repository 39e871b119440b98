"""Neural networks as programs for the runtime: models, losses and metrics."""
