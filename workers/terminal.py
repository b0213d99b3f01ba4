"""A program on a pseudo-terminal, whose keyboard and screen are those of a client elsewhere."""

import fcntl
import math
import os
import signal
import struct
import subprocess
import termios
import time
from collections.abc import Callable
from contextlib import suppress

from admitq.events.store.line import BEAT_S, Line, Screen
from admitq.workers.launch import LaunchError
from admitq.workers.output import RunOutput
from admitq.workers.program import Program

SILENCE_S = 20
_LAST_WORDS_S = 2  # how long a job that must stop waits for its client to read
_HANG_UP_S = 5
_POLL_S = 0.05
_IUTF8 = 0x4000  # erasing takes a whole letter. The same on Linux and macOS.


def _take_terminal() -> None:
    """In the child, which leads a new session. A worker under nohup would pass its ignored signals on."""
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for name in ("HUP", "INT", "QUIT", "TERM", "TSTP", "TTIN", "TTOU"):
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


class TerminalProgram(Program):
    """It starts only once its client has answered. A stop is a hang-up, since shells ignore SIGTERM."""

    def __init__(
        self, argv: tuple[str, ...], output: RunOutput, on_overdue: Callable[[], object], line: Line
    ) -> None:
        super().__init__(argv, output, on_overdue)
        self._line = line
        self._record = output  # Redis gets none of the screen, which shows what was typed
        self._master = -1
        self._screen: Screen | None = None
        self._kill_at = math.inf
        self._end_of_input_at = 0.0

    def run(self) -> int:
        line = self._line
        try:
            status = super().run()
            self._deliver()
            return status
        finally:
            signal.alarm(0)
            line.close()
            if self._master >= 0:
                os.close(self._master)

    def _spawn(self) -> "subprocess.Popen[bytes]":
        line = self._line
        while line.screen is None:
            if self.stopping or line.silent_s > SILENCE_S:
                raise LaunchError("its terminal has no client; start another with `admitq run --pty`")
            line.wait(most_s=_POLL_S)
        self._master, slave = os.openpty()
        try:
            os.set_blocking(self._master, False)
            modes = termios.tcgetattr(slave)
            modes[0] |= _IUTF8
            termios.tcsetattr(slave, termios.TCSANOW, modes)
            self._resize()
            env = {name: value for name, value in self.env.items() if name not in ("LINES", "COLUMNS")}
            return subprocess.Popen(
                self._argv,
                stdin=slave,
                stdout=slave,
                stderr=slave,
                env=env | {"TERM": line.screen.term},
                start_new_session=True,
                preexec_fn=_take_terminal,
                cwd=self.folder,
            )
        finally:
            os.close(slave)

    def _terminate(self) -> None:
        if self._process is None:
            return
        groups = {self._process.pid}
        with suppress(OSError):
            groups.add(os.tcgetpgrp(self._master))
        for group in filter(lambda group: group > 0, groups):
            for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGCONT):
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(group, number)

    def _copy_output(self, process: "subprocess.Popen[bytes]") -> None:
        line, master, is_open = self._line, self._master, True
        while process.poll() is None:
            ready = line.wait(
                [master] if is_open and line.room else [],
                [master] if is_open and line.received else [],
                _POLL_S if is_open else _POLL_S / 10,
            )
            self._resize()
            self._type()
            if master in ready or not is_open:  # /dev/tty can be opened again
                is_open = self._read(line.room)
            self._notice_departure()
        # What the terminal still holds. A program left in the background may never stop writing.
        if self.stopping:
            time.sleep(_POLL_S)
        self._read(2**17)

    def _read(self, most: int) -> bool:
        """False if no process has the terminal open."""
        try:
            while most > 0:
                if not (data := os.read(self._master, most)):
                    return False
                self._line.write(data)
                self._record.write_to_file(data)
                most -= len(data)
        except BlockingIOError:
            pass
        except OSError:
            return False
        return True

    def _type(self) -> None:
        line = self._line
        with suppress(OSError):
            if line.received:
                line.use(os.write(self._master, line.received))
            elif line.ended and time.monotonic() >= self._end_of_input_at:
                # A pipe's end lasts, while a terminal's is one key, which a change of modes loses.
                self._end_of_input_at = time.monotonic() + BEAT_S / 2
                os.write(self._master, termios.tcgetattr(self._master)[6][termios.VEOF])

    def _resize(self) -> None:
        if (screen := self._line.screen) is not None and screen != self._screen:
            self._screen = screen
            fcntl.ioctl(
                self._master, termios.TIOCSWINSZ, struct.pack("4H", screen.rows, screen.columns, 0, 0)
            )

    def _notice_departure(self) -> None:
        """No scheduler need be running for this, so it cannot leave the killing to the guardian."""
        if self._kill_at == math.inf and self._line.silent_s > SILENCE_S:
            self._record.note(f"its terminal's client was silent for {SILENCE_S} s")
            self._kill_at = time.monotonic() + _HANG_UP_S
            self._terminate()
        elif time.monotonic() > self._kill_at:
            self._signal_group(signal.SIGKILL)

    def _deliver(self) -> None:
        line, give_up_at = self._line, math.inf
        line.end()
        line.wait(most_s=0)
        while not line.delivered and line.silent_s <= SILENCE_S and time.monotonic() < give_up_at:
            line.wait(most_s=_POLL_S)
            if self.stopping:
                give_up_at = min(give_up_at, time.monotonic() + _LAST_WORDS_S)
