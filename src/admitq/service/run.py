"""A scheduler process: the projector, with RQ's upkeep beside it while it leads."""

import gc
import logging
import signal
import threading
from pathlib import Path

from admitq.events.store import samples
from admitq.events.store.archive import archive_folder
from admitq.events.store.connection import connect
from admitq.events.store.link import Link
from admitq.events.store.server import server_warnings
from admitq.scheduler.projector import Projector
from admitq.service.health import Pulse
from admitq.service.retention import Keeper, check_folder
from admitq.workers.upkeep.rounds import Upkeep

logger = logging.getLogger("admitq.scheduler")


def collect_rarely() -> None:
    """The state is large and makes almost no garbage, so full collections would be pauses for nothing."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 100)


def run_scheduler(
    url: str | None, config: object | None, name: str, archive: Path | None = None, pulse: Pulse | None = None
) -> None:
    """Until SIGINT or SIGTERM."""
    if (folder := archive_folder(archive)) is not None:
        check_folder(folder)
    link = Link(connect(url))
    link.call("PING")
    for warning in server_warnings(link):
        logger.warning("%s", warning)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    collect_rarely()
    projector = Projector(link, name, config)
    Upkeep(link).start(projector.leading, stop)
    threading.Thread(target=samples.record, args=(link, projector.leading, stop), daemon=True).start()
    threading.Thread(
        target=Keeper(link, url, folder).run, args=(projector.leading, stop), name="keeper", daemon=True
    ).start()
    projector.run(stop, pulse)
