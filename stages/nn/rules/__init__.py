"""Rules that turn the recorded operations into values, and the translator that applies them."""
