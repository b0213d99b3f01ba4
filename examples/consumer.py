"""Follows a pool's log, and resumes where it stopped: python consumer.py CURSOR_FILE

The cursor is saved after the work, so a crash can repeat one event but never skips one.
"""

import sys
from pathlib import Path

from admitq import Client

cursor = Path(sys.argv[1])
draft = cursor.with_name(cursor.name + ".new")
done = int(cursor.read_text()) if cursor.exists() else None

for event in Client().log(since=None if done is None else done + 1, follow=True):
    print(event["seq"], event["type"], event.get("job") or "", flush=True)
    draft.write_text(str(event["seq"]))
    draft.replace(cursor)
