"""Recipes: read and check the YAML, and look after the files that its stages export."""
