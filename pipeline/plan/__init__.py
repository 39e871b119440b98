"""Plans: which stages are reused, which run, and the memory and disk that they need."""
