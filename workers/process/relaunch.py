"""A job's `sys.argv` is its node's, so a launcher such as Lightning's would start a second node."""

import hashlib
import os
import sys

from redis import Redis

_VARIABLE = "ADMITQ_NODE_COMMAND"

_in_job_process = False


def fingerprint(connection: Redis, arguments: int | None = None) -> str:
    """Of this command line and its pool. It is a digest, since either may hold a password."""
    arguments = len(sys.argv[1:]) if arguments is None else arguments
    # `admitq` and `python -m admitq` differ in the program's name, so that counts only where it is all.
    command = sys.argv[1 : 1 + arguments] if arguments else [os.path.basename(name) for name in sys.argv[:1]]
    settings = connection.get_connection_kwargs()
    pool = [settings.get(name) for name in ("host", "port", "path", "db")]
    return f"{arguments}:{hashlib.sha256(ascii((command, pool)).encode()).hexdigest()[:16]}"


def mark(node_fingerprint: str) -> None:
    """In a job process, for the programs that its jobs start."""
    global _in_job_process
    os.environ[_VARIABLE], _in_job_process = node_fingerprint, True


def refuse(connection: Redis) -> None:
    """Exit if a job has started this process with its node's command line, or that and more arguments."""
    marked = os.environ.get(_VARIABLE, "")
    arguments = marked.partition(":")[0]
    if not _in_job_process and arguments.isdecimal() and marked == fingerprint(connection, int(arguments)):
        sys.exit(
            "admitq: a job ran its worker's command line (sys.argv) again, which would start a second node; "
            "submit the script as a program: admitq submit -- python SCRIPT"
        )
