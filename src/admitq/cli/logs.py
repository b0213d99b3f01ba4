"""What the long-running commands write to stderr."""

import logging

from admitq.events.codec import encode
from admitq.events.names import printable, printable_json


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n".join(map(printable, super().format(record).split("\n")))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "at": round(record.created * 1000),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return printable_json(encode(line)).decode()


def set_up_logs(*, json: bool, verbose: bool = False) -> None:
    """The root logger is left to the jobs' own code."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if json else _Text("%(asctime)s %(name)s: %(message)s", "%H:%M:%S"))
    # RQ gives rq.worker a level of its own, at which it logs three lines for each job.
    levels = {"admitq": logging.INFO} | dict.fromkeys(("rq", "rq.worker", "uvicorn"), logging.WARNING)
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.DEBUG if verbose and name == "admitq" else level)
