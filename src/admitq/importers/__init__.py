"""Other schedulers' configs, turned into ours."""

from admitq.importers.conversion import import_files

__all__ = ["import_files"]
