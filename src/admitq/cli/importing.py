"""`import`: another scheduler's config as ours."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from admitq.cli.output import note


def import_(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="YAML or JSON, read as one. - is standard input.")
    ],
) -> None:
    """Print Kueue's, Volcano's or YuniKorn's queues as a config, and name what is left behind."""
    from admitq.importers import import_files  # tomlkit is slow to import

    config, remarks = import_files([Path("/dev/stdin") if str(file) == "-" else file for file in files])
    sys.stdout.buffer.write(config.encode())
    for remark in remarks:
        note(remark)
