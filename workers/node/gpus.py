"""How busy the GPUs of running jobs are. The agent never waits for `nvidia-smi`, and never loads NVML."""

import logging
import math
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from admitq.workers.process.protocol import Board

logger = logging.getLogger("admitq.worker")

_QUERY = ("--query-gpu=index,uuid,utilization.gpu,memory.used", "--format=csv,noheader,nounits")
_EVERY_S = 10.0
_YOUNG_S = 10.0  # a younger job is sampled at each heartbeat, so that a short one has figures too
_PATIENCE_S = 30.0


class Reading(NamedTuple):
    busy: float  # from 0 to 1
    memory: int


def parse(output: str) -> dict[str, Reading]:
    """By index and by UUID. A device that says `[N/A]`, as under MIG, is left out."""
    found = {}
    for line in output.splitlines():
        match [word.strip() for word in line.split(",")]:
            case [index, uuid, busy, mebibytes] if busy.isdecimal() and mebibytes.isdecimal():
                found[index] = found[uuid] = Reading(int(busy) / 100, int(mebibytes) * 2**20)
    return found


class Holding:
    """One member's devices, while it runs."""

    def __init__(self, devices: tuple[int, ...], board: Board, since: float) -> None:
        self.devices, self.board, self.run = devices, board, board.metered_at
        self.since = self._read_at = since
        self._worked_at = dict.fromkeys(devices, since)
        self.idle_s: dict[int, float] = {}

    def note(self, readings: dict[int, Reading], now: float) -> None:
        board = self.board
        own = {device: readings[device] for device in self.devices if device in readings}
        self._worked_at |= {device: now for device, reading in own.items() if reading.busy}
        self.idle_s = {device: round(now - self._worked_at[device], 1) for device in own}
        if own and board.metered_at == self.run:
            span_s = min(now - self._read_at, 2 * _EVERY_S)  # one reading does not stand for an outage
            board.gpu_peak = max(board.gpu_peak * (board.gpu_s >= 0), sum(it.memory for it in own.values()))
            board.gpu_s = max(0.0, board.gpu_s) + span_s * sum(it.busy for it in own.values())
        self._read_at = now


class GpuSampler:
    def __init__(self, names: Sequence[str], watch: Callable[[int, Callable[[], None] | None], None]) -> None:
        """`names` are what CUDA calls the node's devices."""
        self._names, self._watch = names, watch
        self._program = shutil.which("nvidia-smi")
        self._process: subprocess.Popen[bytes] | None = None
        self._holdings: list[Holding] = []
        self._output = b""
        self._asked_at = -math.inf
        self._warned = False

    def tick(self, holdings: list[Holding]) -> None:
        now = time.monotonic()
        if self._process is not None:
            if now - self._asked_at > _PATIENCE_S:
                self._complain("hangs")
                self.close()
                self._deliver("")
            # One that is stuck in the driver does not die, and a second would only join it.
            if self._process.poll() is None or not (self._process.stdout and self._process.stdout.closed):
                return
            self._process = None
        if self._program and any(
            now - it.since < _YOUNG_S or now - self._asked_at >= _EVERY_S for it in holdings
        ):
            self._holdings, self._output, self._asked_at = holdings, b"", now
            self._ask(self._program)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._hang_up()

    def _ask(self, program: str) -> None:
        try:
            self._process = subprocess.Popen(
                [program, *_QUERY],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        except OSError as error:
            self._complain(f"cannot be run ({error.strerror})")
            self._deliver("")
            return
        assert self._process.stdout is not None
        pipe = self._process.stdout.fileno()
        self._watch(pipe, lambda: self._read(pipe))

    def _read(self, pipe: int) -> None:
        if data := os.read(pipe, 65_536):
            self._output = (self._output + data)[-65_536:]
        else:
            self._hang_up()
            self._deliver(self._output.decode(errors="replace"))

    def _hang_up(self) -> None:
        if self._process is not None and (pipe := self._process.stdout) is not None and not pipe.closed:
            self._watch(pipe.fileno(), None)
            pipe.close()

    def _deliver(self, output: str) -> None:
        listed, now = parse(output), time.monotonic()
        readings = {
            device: reading
            for device, name in enumerate(self._names)
            for key, reading in listed.items()
            if key == name or (name.startswith("GPU-") and key.startswith(name))  # CUDA takes a UUID's start
        }
        if not readings:
            self._complain("gives no figures for this node's devices")
        for holding in self._holdings:
            holding.note(readings, now)

    def _complain(self, trouble: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("nvidia-smi %s, so GPU use is not measured for now", trouble)
