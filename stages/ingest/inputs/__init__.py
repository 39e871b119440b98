"""The keys of `ingest`, and the files that they name, opened."""
