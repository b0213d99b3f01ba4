"""When a task is due."""

from datetime import datetime
from zoneinfo import ZoneInfo

from admitq.events.config import Task


def next_due_ms(task: Task, handled_ms: int = 0) -> int | None:
    """The first due time after those that have been handled. None if the task has no schedule."""
    after_ms = max(task.since, handled_ms)
    if task.every_ms:
        return after_ms + task.every_ms - (after_ms - task.since) % task.every_ms
    if task.cron is None:
        return None
    from croniter import croniter  # type: ignore[import-untyped]  # slow to import

    zone, fields = ZoneInfo(task.timezone), task.cron.split()
    by_the_hour = task.cron.lower() == "@hourly" or (len(fields) > 1 and fields[1].startswith("*"))
    times = croniter(task.cron, datetime.fromtimestamp(after_ms // 1000, zone))
    while True:
        due_s: float = times.get_next(float)
        # When clocks go back, croniter gives a time of the repeated hour twice.
        if due_s * 1000 > after_ms and (by_the_hour or not datetime.fromtimestamp(due_s, zone).fold):
            return round(due_s * 1000)
