"""Deciding that an agent or a holder has gone silent."""

from admitq.events.state import State
from admitq.events.store import beats
from admitq.events.store.link import Link

CHECK_EVERY_MS = 250
_LONGEST_STEP_MS = 1000


class Liveness:
    """Only silence that this leader has watched counts.

    Comparing heartbeats with the clock would declare every node lost after Redis was away or
    frozen, or after a clock jumped.
    """

    def __init__(self, link: Link, now: int) -> None:
        self._link = link
        self._checked_at = now
        self._silences: dict[str, tuple[bytes, int]] = {}

    def check(self, state: State, now: int) -> None:
        if 0 <= now - self._checked_at < CHECK_EVERY_MS:
            return
        step_ms = max(0, min(now - self._checked_at, _LONGEST_STEP_MS))
        self._checked_at = now
        watched = dict.fromkeys([*state.agents, *state.holders], b"") | beats.last_beats(self._link)
        silences = {}
        for agent, beat in watched.items():
            before, silent_ms = self._silences.get(agent, (None, 0))
            silent_ms = silent_ms + step_ms if beat == before else 0
            if silent_ms >= state.config.node_timeout_ms:
                beats.declare_lost(self._link, agent, beat)
            else:
                silences[agent] = (beat, silent_ms)
        self._silences = silences
