"""Run one scan: take its blocks from where they are stored, through the ops, and back."""
