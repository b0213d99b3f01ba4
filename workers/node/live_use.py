"""Passing on what running jobs have used so far, for `why` and `status`."""

import time
from collections.abc import Iterable

from admitq.events.store.link import Link
from admitq.events.store.live_use import LiveUse, showing
from admitq.workers.node.gpus import GpuSampler, Holding
from admitq.workers.node.member import Member
from admitq.workers.process.meter import used_on
from admitq.workers.writes import write


class UseRelay:
    def __init__(self, link: Link, node: str, gpus: GpuSampler | None) -> None:
        self._link, self._node, self._gpus = link, node, gpus
        self._holdings: dict[bytes, Holding] = {}
        self._shown = False

    def show(self, members: Iterable[Member]) -> None:
        found, holdings = [], {}
        for member in members:
            if member.process is None or (used := used_on(board := member.process.board)) is None:
                continue
            grant, holding = member.grant, None
            if grant.devices:
                holding = holdings[member.field] = self._holdings.get(member.field) or Holding(
                    grant.devices, board, member.started_at or time.monotonic()
                )
            if board.sampled_for == board.metered_at:
                found.append(LiveUse(grant.job, grant.attempt, used, holding.idle_s if holding else {}))
        self._holdings = holdings
        if self._gpus is not None:
            self._gpus.tick(list(holdings.values()))
        if found or self._shown:
            write(self._link, showing(self._node, found))
            self._shown = bool(found)
