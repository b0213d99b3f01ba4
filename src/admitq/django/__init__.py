"""The Django app: `Backend` for Django's tasks, and `with_options` to give a task admitq's options."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Backend", "with_options"]

if TYPE_CHECKING:
    from admitq.django.backend import Backend
    from admitq.django.options import with_options
else:

    def __getattr__(name: str) -> object:
        """They need the tasks framework and the settings. `worker --django` imports this without either."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{'backend' if name == 'Backend' else 'options'}"), name)
