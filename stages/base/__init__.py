"""What several stages share as stages: their base classes, and the `Graph` that users open."""
