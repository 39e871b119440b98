"""Runnable example recipes."""
