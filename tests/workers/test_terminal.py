"""The node's end of a terminal, with no pool to cancel its job."""

import subprocess
import sys

from admitq.events.store.line import Line, Screen
from admitq.events.store.link import Link
from support.pool import PATIENCE_S, wait_for

NODE = """
import sys
from redis import Redis
from admitq.events.store import line
from admitq.events.store.link import Link
from admitq.workers import terminal
from admitq.workers.output import RunOutput

line.BEAT_S, terminal.SILENCE_S, terminal._HANG_UP_S = 0.02, 0.5, 0.1
link = Link(Redis.from_url(sys.argv[1]))
argv = ("sh", "-c", "trap '' HUP TERM; echo deaf; exec sleep 600")
end = line.Line(link, "job", "node", "run")
print(terminal.TerminalProgram(argv, RunOutput(link, "job", bool), bool, end).run())
"""


def start_node(pool):
    return subprocess.Popen(
        [sys.executable, "-c", NODE, pool.url], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_a_program_that_ignores_the_hang_up_is_killed_once_its_client_is_silent(module_pool):
    client = Line(Link(module_pool.redis), "job", "client")
    client.show(Screen())
    node = start_node(module_pool)
    wait_for(lambda: client.wait() or b"deaf" in client.received)
    client.close()
    assert node.communicate(timeout=PATIENCE_S)[0] == "-9\n"


def test_no_program_starts_without_a_client(module_pool):
    assert "its terminal has no client" in start_node(module_pool).communicate(timeout=PATIENCE_S)[0]
