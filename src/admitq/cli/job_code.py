"""What `admitq worker` imports for its jobs: at its start, and in a new interpreter after each SIGHUP."""

import importlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from redis import Redis
from rq.serializers import resolve_serializer
from rq.utils import import_attribute

from admitq.cli.django_flag import set_up_django
from admitq.cli.logs import set_up_logs
from admitq.events.errors import InputError
from admitq.events.store.connection import connect
from admitq.workers.worker import Worker


@dataclass(frozen=True, kw_only=True)
class JobCode:
    name: str
    path: Sequence[Path]
    django: bool
    preload: Sequence[str]
    serializer: str | None
    exception_handlers: Sequence[str]

    def load(self, connection: Redis) -> Worker:
        for folder in self.path:
            if not folder.is_dir():
                raise InputError(f"--path {folder} is not a folder")
        sys.path[:0] = [str(folder.resolve()) for folder in (*self.path, Path.cwd())]
        if self.django:
            set_up_django()
        try:
            for module in self.preload:
                importlib.import_module(module)
            return Worker(
                [],
                name=self.name,
                connection=connection,
                serializer=resolve_serializer(self.serializer) if self.serializer else None,
                exception_handlers=[import_attribute(handler) for handler in self.exception_handlers],
                prepare_for_work=False,
            )
        except InputError:
            raise
        except (ImportError, AttributeError, NotImplementedError, ValueError) as error:
            raise InputError(f"cannot load --preload, --serializer or --exception-handler: {error}") from None

    def load_again(self, url: str | None, *, json_logs: bool, verbose: bool) -> Worker:
        set_up_logs(json=json_logs, verbose=verbose)
        return self.load(connect(url))
