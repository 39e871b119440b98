"""Carry out a plan: schedule its stages, and run each to a stored result."""
