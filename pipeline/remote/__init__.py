"""Files at URLs, through fsspec. A run with only local paths never imports fsspec."""
