"""Link and edge tasks: decoders, their losses, and the metrics that rank nodes."""
