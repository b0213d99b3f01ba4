"""Deciding that an agent or a holder has gone silent, or that a grant's lease has run out."""

from typing import NamedTuple

from admitq.events.state import State
from admitq.events.store import beats, grant_leases
from admitq.events.store.link import Link

CHECK_EVERY_MS = 250
_LONGEST_STEP_MS = 1000


class _Silence(NamedTuple):
    beat: beats.Beat | None
    ms: int


class Liveness:
    """Only silence that this leader has watched counts.

    Comparing heartbeats with the clock would declare every node lost after Redis was away or
    frozen, or after a clock jumped.
    """

    def __init__(self, link: Link, now: int) -> None:
        self._link = link
        self._checked_at = now
        self._silences: dict[str, _Silence] = {}

    def check(self, state: State, now: int) -> None:
        if 0 <= now - self._checked_at < CHECK_EVERY_MS:
            return
        passed_ms, self._checked_at = max(0, now - self._checked_at), now
        watched = dict.fromkeys([*state.agents, *state.holders]) | beats.last_beats(self._link)
        silences = {}
        for agent, beat in watched.items():
            lender = grant_leases.lender_of(agent)
            if lender and (beat is None or agent not in state.holders):
                # Before its lease begins, it lives by its lender. After its grant, nothing is left to keep.
                if beat is not None or watched.get(lender) is None:
                    beats.declare_lost(self._link, agent, beat)
                continue
            timeout_ms = beat.lasts_ms if lender and beat else state.config.node_timeout_ms
            # No single pause of Redis, or jump of its clock, may add up to a timeout.
            step_ms = min(passed_ms, _LONGEST_STEP_MS, max(CHECK_EVERY_MS, timeout_ms // 4))
            before = self._silences.get(agent)
            if before is None or before.beat != beat:
                silences[agent] = _Silence(beat, 0)
            elif before.ms + step_ms < max(timeout_ms, beat.lasts_ms if beat else 0):
                silences[agent] = _Silence(beat, before.ms + step_ms)
            else:
                beats.declare_lost(self._link, agent, beat)
        self._silences = silences
