"""The `admitq` command. Each module of this package holds one family of commands."""

from admitq.cli.app import main

__all__ = ["main"]
