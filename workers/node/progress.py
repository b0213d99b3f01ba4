"""Passing on the progress that jobs leave on their boards, so that reporting it costs a job no I/O."""

from collections.abc import Iterable

from admitq.events.store import progress
from admitq.events.store.link import Link, Words
from admitq.workers.node.member import Member
from admitq.workers.writes import write


class ProgressRelay:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.shown: dict[bytes, Words] = {}  # by grant, with the command that removes it
        self.obsolete: list[Words] = []

    def show(self, members: Iterable[Member]) -> None:
        commands: list[Words] = []
        for member in members:
            if member.process is not None and (found := member.process.board.progress) is not None:
                grant = member.grant
                self.shown[member.field] = progress.removal(grant.token, grant.rank)
                commands += progress.showing(grant.token, grant.rank, found)
        if commands:
            write(self._link, *commands)

    def forget(self, member: Member) -> None:
        if removal := self.shown.pop(member.field, None):
            self.obsolete.append(removal)

    def remove_obsolete(self) -> None:
        write(self._link, *self.obsolete)
        self.obsolete = []
