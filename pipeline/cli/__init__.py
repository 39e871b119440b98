"""The `outcrop` command."""

from outcrop.pipeline.cli.commands import main

__all__ = ["main"]
