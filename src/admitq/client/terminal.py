"""This end of a job's terminal: keys go to the node, and what its program draws comes back."""

import os
import queue
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from admitq.client import programs
from admitq.events.errors import AdmitqError, UnavailableError
from admitq.events.store import keys, rows
from admitq.events.store.line import BEAT_S, Line, Screen
from admitq.events.store.link import Link
from admitq.workers.job import Job
from admitq.workers.upkeep.withdrawal import cancel_in_any_state

_GIVE_UP = b"\x1d"  # Ctrl-]
_CUT_OFF_S = 3
_OUTAGE_S = 120
_ENDING_POLL_S = 0.02
# What a full-screen program would have undone: its screen, hidden cursor, mouse, paste marks and colours.
_PLAIN = b"\x1b[?1047l\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[0m\r\n"


class TerminalLostError(AdmitqError):
    pass


class _Display:
    """Writes in a thread, so that keys and heartbeats still pass while the reader is slow.

    Making the descriptor non-blocking would also change it for the shell that shares it.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._writing = 0
        self._error: OSError | None = None
        self.bell, self._ring = os.pipe()
        threading.Thread(target=self._write, daemon=True).start()

    def show(self, line: Line, *, rung: bool) -> None:
        if rung:
            os.read(self.bell, 1)
            if self._error is not None:
                raise TerminalLostError(f"its output cannot be written ({self._error.strerror})")
            line.use(self._writing)
            self._writing = 0
        if line.received and not self._writing:
            self._writing = len(line.received)
            self._chunks.put(bytes(line.received))

    def close(self) -> None:
        self._chunks.put(b"")

    def _write(self) -> None:
        while chunk := memoryview(self._chunks.get()):
            try:
                while chunk:
                    select.select([], [self._descriptor], [])
                    with suppress(BlockingIOError):
                        chunk = chunk[os.write(self._descriptor, chunk) :]
            except OSError as error:
                self._error = error
            os.write(self._ring, b".")
        os.close(self.bell)
        os.close(self._ring)


@contextmanager
def _raw(descriptor: int) -> Iterator[None]:
    """Neither change waits for output or drops what was typed ahead."""
    before = termios.tcgetattr(descriptor)

    def enter(*_: object) -> None:
        with suppress(termios.error):
            tty.setraw(descriptor, termios.TCSANOW)

    handler = signal.signal(signal.SIGCONT, enter)  # a shell resets the terminal of a job that was stopped
    try:
        enter()
        yield
    finally:
        signal.signal(signal.SIGCONT, handler)
        with suppress(termios.error):  # it may have been closed
            termios.tcsetattr(descriptor, termios.TCSANOW, before)


def _screen() -> Screen:
    term = os.environ.get("TERM") or "dumb"
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            if all(size := os.get_terminal_size(descriptor)):
                return Screen(term, size.lines, size.columns)
    return Screen(term)


@contextmanager
def _waking_on_resize() -> Iterator[int]:
    bell, ring = os.pipe()
    os.set_blocking(ring, False)
    handler = signal.signal(signal.SIGWINCH, lambda *_: None)
    before = signal.set_wakeup_fd(ring, warn_on_full_buffer=False)
    try:
        yield bell
    finally:
        signal.set_wakeup_fd(before)
        signal.signal(signal.SIGWINCH, handler)
        os.close(bell)
        os.close(ring)


class Attachment:
    """Joins this process's stdin and stdout to a job. For the main thread."""

    def __init__(self, link: Link, job: str, actor: str, tell: Callable[[str], None]) -> None:
        self._link, self._job, self._actor, self._tell = link, job, actor, tell
        self._line = Line(link, job, "client")
        self._is_terminal = os.isatty(0)
        self._cut_off = False
        self._lacks_newline = False
        self._reached_at = time.monotonic()

    def run(self, while_waiting: Callable[[], None]) -> int:
        """Returns the job's exit code. If it raises, for a signal too, it has cancelled the job."""
        link, line = self._link, self._line
        try:
            line.listen()
            link.call("SADD", keys.TERMINALS, self._job)
            if self._await_node(while_waiting):
                self._announce()
                self._converse()
        except BaseException:
            # After an outage the upkeep does it.
            with suppress(UnavailableError):
                cancel_in_any_state(link, [self._job], self._actor)
                link.call("SREM", keys.TERMINALS, self._job)
            raise
        finally:
            line.close()
        with suppress(UnavailableError):
            link.call("SREM", keys.TERMINALS, self._job)
        return programs.exit_code(link, self._job)

    def _await_node(self, while_waiting: Callable[[], None]) -> bool:
        """False if the job ends first. The terminal is left as it is, so Ctrl-C is a signal."""
        line, due = self._line, time.monotonic() + BEAT_S
        while not line.met:
            line.wait()
            if not line.met and time.monotonic() >= due:
                if self._has_ended():
                    return False
                if line.fault is None:
                    while_waiting()
                due = time.monotonic() + BEAT_S
        return True

    def _announce(self) -> None:
        with suppress(UnavailableError):
            if (row := rows.read_job(self._link, self._job)) and row.run:
                self._tell(f"job {self._job} runs on {row.run.places[0].node}.")

    def _converse(self) -> None:
        line, display, due = self._line, _Display(1), 0.0
        with ExitStack() as stack:
            stack.callback(display.close)
            resized = stack.enter_context(_waking_on_resize())
            if self._is_terminal:
                stack.enter_context(_raw(0))
            stack.callback(self._tidy_screen)
            while True:
                line.show(_screen())
                keyboard = [0] if line.room and not line.ended else []
                ready = line.wait([display.bell, resized, *keyboard], most_s=max(0, due - time.monotonic()))
                if resized in ready:
                    os.read(resized, 4096)
                if 0 in ready:
                    self._read_keys()
                display.show(line, rung=display.bell in ready)
                if line.ended:
                    due = min(due, time.monotonic() + _ENDING_POLL_S)
                if time.monotonic() >= due:
                    if not line.received and self._is_over():
                        return
                    self._notice_silence()
                    due = time.monotonic() + BEAT_S

    def _read_keys(self) -> None:
        try:
            data = os.read(0, self._line.room)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if self._is_terminal and not data:
            raise TerminalLostError("its terminal was closed")
        if self._is_terminal and self._cut_off and data == _GIVE_UP:
            raise TerminalLostError("its node does not answer")
        if data:
            self._line.write(data)
            self._lacks_newline = not data.endswith((b"\n", b"\r"))
        else:
            self._line.write(b"\n" * self._lacks_newline)  # a shell takes no Ctrl-D in the middle of a line
            self._line.end()

    def _has_ended(self) -> bool:
        try:
            if self._line.fault is not None:
                raise self._line.fault
            status = self._link.call("HGET", Job.key_for(self._job), "status")
        except UnavailableError:
            if time.monotonic() > self._reached_at + _OUTAGE_S:
                raise
            return False
        self._reached_at = time.monotonic()
        return status in programs.ENDED

    def _is_over(self) -> bool:
        """A second shell would pass for the first, without its variables and its programs."""
        line = self._line
        if not line.ended and line.fault is None and time.monotonic() < line.heard_at + 2 * BEAT_S:
            self._reached_at = time.monotonic()
            return False
        if self._has_ended():
            return True
        with suppress(UnavailableError):
            row = None if line.fault else rows.read_job(self._link, self._job)
            if row is not None and (row.run is None or row.run.token != line.run):
                raise TerminalLostError("it was evicted" if line.ended else "its node was lost")
        return False

    def _notice_silence(self) -> None:
        line = self._line
        cut_off = not line.ended and time.monotonic() > line.heard_at + _CUT_OFF_S
        if cut_off and not self._cut_off:
            way_out = "Ctrl-]" if self._is_terminal else "Ctrl-C"
            self._tell(
                f"{'Redis' if line.fault else 'the node'} does not answer. Wait, or {way_out} gives up."
            )
        elif self._cut_off and not cut_off:
            self._tell("connected again.")
        self._cut_off = cut_off

    def _tidy_screen(self) -> None:
        if not self._line.ended and os.isatty(1) and select.select([], [1], [], 0)[1]:
            with suppress(OSError):
                os.write(1, _PLAIN)
