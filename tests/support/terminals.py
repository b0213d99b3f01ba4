"""A command on a real pseudo-terminal, with the test as its user."""

import fcntl
import os
import re
import struct
import subprocess
import termios
import threading
from contextlib import suppress

from support.pool import PATIENCE_S, wait_for


class Terminal:
    def __init__(self, command, env, rows=30, columns=100):
        self._master, self._slave = os.openpty()
        self.resize(rows, columns)
        self._modes = termios.tcgetattr(self._slave)
        self.screen, self._seen = bytearray(), 0
        self.process = subprocess.Popen(command, env=env, preexec_fn=lambda: os.login_tty(self._slave))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._master, 2**16):
                self.screen += data

    def resize(self, rows, columns):
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        keys = memoryview(keys.encode() if isinstance(keys, str) else keys)
        while keys:
            keys = keys[os.write(self._master, keys) :]

    def expect(self, pattern):
        """The next match on the screen."""
        search = re.compile(pattern.encode(), re.DOTALL).search
        found = wait_for(lambda: search(bytes(self.screen), self._seen), pattern)
        self._seen = found.end()
        return found

    @property
    def is_as_it_was(self):
        return termios.tcgetattr(self._slave) == self._modes

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._slave)
        self._reader.join(PATIENCE_S)
        os.close(self._master)
        print(bytes(self.screen[-2000:]))
